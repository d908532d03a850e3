"""What an earlier release stored still opens whole. Each folder here was recorded by one."""

import json
from pathlib import Path

import pytest
import torch

from collatekit import BucketBatchSampler
from examplekit.errors import UserError
from tests.helpers import EXAMPLES, checkpoint_of, losses_of

from .record import SAMPLERS, fill, output_of, write_data

RELEASES = sorted(Path(__file__).parent.glob("version*"))
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def stored_run(release, example, folder):
    record = json.loads((release / f"{example}.json").read_text())
    torch.save(fill(record["checkpoint"]), folder / "checkpoint.pt")
    return record


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_stored_run_predicts_what_it_did(release, example, tmp_path):
    record, (_, inputs) = stored_run(release, example, tmp_path), write_data(example, tmp_path)
    lines = output_of(f"{example}.predict", "--run", tmp_path, *inputs)
    if example == "sparse_tuples":
        recorded = list(map(float, record["predictions"]))
        assert list(map(float, lines)) == pytest.approx(recorded, rel=1e-5)
    else:
        assert lines == record["predictions"]


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_stored_run_resumes_with_nothing_lost(release, example, tmp_path):
    stored = fill(stored_run(release, example, tmp_path)["checkpoint"])
    stored["args"]["plain"] = True  # a flag that is gone
    torch.save(stored, tmp_path / "checkpoint.pt")
    before = stored["training"]
    resume = "--data", write_data(example, tmp_path)[0], "--out", tmp_path, "--resume"
    output_of(f"{example}.fixed", *resume)  # no epoch is left, so it saves what it has read
    after = checkpoint_of(tmp_path)["training"]
    assert (
        after["optimizer"].pop("param_groups")[0]["lr"]
        == (before["optimizer"].pop("param_groups")[0]["lr"])
    )
    torch.testing.assert_close({name: after[name] for name in before}, before, rtol=0, atol=0)

    output_of(f"{example}.fixed", *resume, "--epochs", 2)
    first, _ = losses_of(tmp_path)
    assert first == before["history"][0]["train_loss"]
    assert checkpoint_of(tmp_path)["training"]["steps"] == 2 * before["steps"]


@pytest.mark.parametrize("name", SAMPLERS)
def test_a_stored_sampler_state_yields_the_rest_of_its_epoch(release, name):
    record = json.loads((release / "sampler.json").read_text())[name]
    sampler = BucketBatchSampler(**SAMPLERS[name])
    sampler.load_state_dict(record["state"])
    assert list(sampler) == record["rest"] != []


def test_a_stored_sparse_run_whose_hash_differs_resumes_if_its_counts_match(
    release, tmp_path, capsys
):
    if stored_run(release, "sparse_tuples", tmp_path) and checkpoint_of(tmp_path)["version"] > 1:
        pytest.skip("only version 1 hashes the last bit")
    data, _ = write_data("sparse_tuples", tmp_path)
    torch.save(
        before := checkpoint_of(tmp_path) | {"data": "from another CPU"}, tmp_path / "checkpoint.pt"
    )
    resume = "sparse_tuples.fixed", "--data", data, "--out", tmp_path, "--resume", "--epochs", 2
    output_of(*resume)
    assert "Its counts match" in capsys.readouterr().err
    torch.save(before, tmp_path / "checkpoint.pt")
    data.write_text(data.read_text() + "\n1 1:1")
    with pytest.raises(UserError, match="data differs"):
        output_of(*resume)


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_stored_run_keeps_its_splits_though_a_new_one_cuts_others(release, example, tmp_path):
    stored = fill(stored_run(release, example, tmp_path)["checkpoint"])
    resume = "--data", write_data(example, tmp_path)[0], "--out", tmp_path, "--resume"
    for epochs in (2, 3):  # the second time from today's format
        output_of(f"{example}.fixed", *resume, "--epochs", epochs)
    # Version 1 holds no splits, and cut them as version 2 did.
    listed = json.loads((RELEASES[1] / f"{example}.json").read_text())["checkpoint"]
    expected = fill(listed) if stored["version"] == 1 else stored
    assert checkpoint_of(tmp_path)["data"] == expected["data"]

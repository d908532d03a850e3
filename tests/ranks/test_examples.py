"""All three examples under torchrun, in two real processes, with batches sized by a budget."""

import importlib
import json
import shutil

import numpy as np
import pytest
import torch

from seq2seq_translation.data.synthetic import synthetic_splits
from tests.helpers import checkpoint_of, flags, metrics_of

from .helpers import torchrun, torchrun_nodes

pytestmark = pytest.mark.xdist_group("torchrun")  # so that the launch happens once

WAYS = {
    "images": ("image_variable_size", "--budget", 400),
    "one by one": ("image_variable_size", "--budget", 400, "--strategy", "per-sample"),
    "sentences": ("seq2seq_translation", "--budget", 150),
    "records": ("sparse_tuples", "--budget", 20),
    "same size": ("sparse_tuples", "--budget", 20, "--strategy", "same-size"),
}


def make_data(folder):
    rng = np.random.default_rng(0)
    for index in range(31):
        (folder / f"image_variable_size/{index % 2}").mkdir(parents=True, exist_ok=True)
        image = rng.random((*rng.integers(2, 14, 2), 3))
        np.save(folder / f"image_variable_size/{index % 2}/{index}.npy", image)
    pairs = [("English", "Hinglish"), *synthetic_splits()["test"][:31]]
    (folder / "seq2seq_translation").write_text("\n".join(map(",".join, pairs)))
    lines = [f"{n} " + " ".join(f"{i}:{rng.random()}" for i in range(1 + n % 7)) for n in range(31)]
    (folder / "sparse_tuples").write_text("\n".join(lines))


def command(folder, way, out, *more):
    example, *options = WAYS[way]
    places = "--data", folder / example, "--out", folder / out, "--device", "cpu"
    return example, flags(*places, *options, *more)


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder, runs = tmp_path_factory.mktemp("ranks"), {}
    make_data(folder)
    for way in WAYS:
        runs[f"{way}, no dropout"] = command(folder, way, way, "--epochs", 1)
    runs["straight"] = command(folder, "sentences", "straight", "--epochs", 2)
    runs["stopped"] = command(folder, "sentences", "resumed", "--epochs", 1)
    runs["resumed"] = command(folder, "sentences", "resumed", "--epochs", 2, "--resume")
    (folder / "runs.json").write_text(json.dumps(runs))
    output = torchrun("tests.ranks.train_examples", folder)
    seen = [torch.load(folder / f"rank{rank}.pt", weights_only=False) for rank in (0, 1)]
    return folder, seen, output


def one_process(folder, way, monkeypatch):
    """The example's `fixed`, and the model and validation loader that a single process builds."""

    def stop(training, _, validation):
        raise StopIteration((training.model.eval(), validation))

    example, argv = command(folder, way, "alone", "--overwrite")
    fixed = importlib.import_module(f"{example}.fixed")
    monkeypatch.setattr(fixed, "fit", stop)
    with pytest.raises(StopIteration) as stopped:
        fixed.main(argv)
    return fixed, *stopped.value.value


@pytest.mark.parametrize("way", WAYS)
def test_the_gradient_is_that_of_one_process_on_the_joined_batch(launch, way, monkeypatch):
    folder, seen, _ = launch
    fixed, model, _ = one_process(folder, way, monkeypatch)
    runs = [rank[f"{way}, no dropout"] for rank in seen]
    usual = 25 / checkpoint_of(folder / way)["training"]["steps"]  # training samples per step
    assert len(runs[0]["steps"]) == 2  # as many as were written down
    for steps in zip(*(run["steps"] for run in runs), strict=True):
        model.load_state_dict(steps[0]["weights"])
        pieces = [part for step in steps for part in step["parts"]]
        sums, counts = zip(*(fixed.loss(model, piece) for piece in pieces), strict=True)
        model.zero_grad()
        (sum(sums) / sum(counts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        samples = sum(len(next(iter(fixed.strategies.view(piece).values()))) for piece in pieces)
        expected = [parameter.grad * samples / usual for parameter in model.parameters()]
        for step in steps:
            torch.testing.assert_close(step["gradients"], expected, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("way", WAYS)
def test_each_sample_is_trained_on_and_evaluated_once(launch, way, monkeypatch):
    folder, seen, _ = launch
    first, second = (rank[f"{way}, no dropout"] for rank in seen)
    assert first["count"] == second["count"] > 1
    training = checkpoint_of(folder / way)["training"]
    assert training["samples"] == metrics_of(folder / way)["samples"]["train"] == 25

    fixed, model, validation = one_process(folder, way, monkeypatch)
    model.load_state_dict(training["best_weights"])
    for name, value in fixed.evaluate(model, validation).items():
        assert training["history"][0][f"validation_{name}"] == pytest.approx(value, rel=1e-5)


def test_only_the_first_rank_writes_and_prints(launch):
    _, seen, output = launch
    assert (seen[0]["straight"]["saves"], seen[1]["straight"]["saves"]) == (3, 0)
    assert output.count("was the best on validation") == len(seen[0])


def test_a_resumed_run_ends_with_the_same_weights(launch):
    weights = [
        checkpoint_of(launch[0] / run)["training"]["weights"] for run in ("straight", "resumed")
    ]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_two_nodes_train_as_two_processes_do_and_need_a_shared_folder_to_resume(launch, tmp_path):
    folder, disks = launch[0], [tmp_path / "first", tmp_path / "second"]
    for disk in disks:
        disk.mkdir()
        shutil.copy(folder / "seq2seq_translation", disk / "pairs.csv")
    module = "seq2seq_translation.fixed"
    options = "--data", "pairs.csv", "--budget", 150, "--epochs", 2, "--out", "run"
    options += "--device", "cpu"

    nodes = torchrun_nodes(disks, module, *options)
    for node in nodes:
        assert node.returncode == 0, node.stderr[-4000:]
    assert "in 2 processes" in nodes[0].stdout
    assert not (disks[1] / "run").exists()
    runs = [checkpoint_of(run)["training"] for run in (disks[0] / "run", folder / "straight")]
    torch.testing.assert_close(runs[0]["weights"], runs[1]["weights"], rtol=0, atol=0)

    nodes = torchrun_nodes(disks, module, *options, "--resume")
    assert all(node.returncode for node in nodes)
    assert any("Let them all share run" in node.stderr for node in nodes)
    assert checkpoint_of(disks[0] / "run")["training"]["history"] == runs[0]["history"]

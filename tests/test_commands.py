"""What all three examples promise, mostly through the real commands."""

import dataclasses
import importlib
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from PIL import Image

from examplekit import UserError
from examplekit.run_folder import RUN_FILES
from seq2seq_translation.data.synthetic import synthetic_splits
from sparse_tuples.predict import TrainedRun

from .helpers import EXAMPLES, ROOT, checkpoint_of, command, flags, losses_of, metrics_of

METRICS = dict(zip(EXAMPLES, [{"accuracy"}, {"chrf", "bleu"}, {"r2", "mae"}], strict=True))
SHARED_FLAGS = (
    "data out epochs batch_size budget lr seed device num_workers strategy no_bucket limit "
    "collatekit resume overwrite wandb amp"
)


@pytest.fixture(scope="module", params=EXAMPLES)
def example(request):
    return request.param


@pytest.fixture(scope="module")
def tiny(example, tmp_path_factory):
    """The flags for a run of a second or so, and two inputs to predict from."""
    folder, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    if example == "image_variable_size":
        data = folder
        for index in range(30):
            (folder / str(index % 2)).mkdir(exist_ok=True)
            np.save(folder / f"{index % 2}/{index}.npy", rng.random((*rng.integers(2, 14, 2), 128)))
        inputs = [folder / "0/0.npy", folder / "1/1.npy"]
    elif example == "seq2seq_translation":
        data, inputs = folder / "pairs.csv", ["call mum", "मुझे चाय चाहिए"]
        data.write_text(
            "\n".join(map(",".join, [("English", "Hinglish"), *synthetic_splits()["test"][:30]]))
        )
    else:
        data, inputs = folder / "records.svm", [folder / "one.svm"] * 2
        lines = [f"{n} " + " ".join(f"{i}:{rng.random()}" for i in range(n % 7)) for n in range(30)]
        data.write_text("\n".join(lines))
        inputs[0].write_text(lines[5])
    return flags("--data", data, "--epochs", 3), inputs


def slow_but_for_records(test):
    """For a launch of the real command. The examples share what it tests."""
    slow = [pytest.param(example, marks=pytest.mark.slow) for example in EXAMPLES[:2]]
    return pytest.mark.parametrize("example", [*slow, EXAMPLES[2]], indirect=True)(test)


def train(example, *options):
    importlib.import_module(f"{example}.fixed").main(flags(*options))


@pytest.fixture(scope="module")
def reference(example, tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    train(example, *tiny[0], "--batch-size", 4, "--out", folder)
    return folder


@slow_but_for_records
def test_broken_shows_every_case_and_exits_zero(example):
    result = command(f"{example}.broken")
    cases = importlib.import_module(f"{example}.broken").CASES
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("  cause: ") == len(cases) >= 6


@slow_but_for_records
def test_fixed_runs_as_a_script_on_built_in_data(example, tmp_path):
    argv = [sys.executable, ROOT / example / "fixed.py", "--limit", "8", "--epochs", "1"]
    output = subprocess.check_output(argv, cwd=tmp_path, encoding="utf-8")
    [folder] = (tmp_path / "runs").iterdir()
    assert sorted(path.name for path in folder.iterdir()) == sorted(RUN_FILES)
    assert all(words in output for words in ("synthetic", "baseline", "share of padding"))
    metrics = metrics_of(folder)
    assert metrics["test"].keys() == metrics["baseline"].keys() == METRICS[example]
    assert metrics["samples"]["train"] == 8
    assert metrics["samples_per_second"] > 0
    for name in ("curves.png", "batch.png"):
        assert len(Image.open(folder / name).getcolors(2**24)) > 10


@slow_but_for_records
def test_predict_prints_a_line_per_input(example, tiny, reference):
    result = command(f"{example}.predict", "--run", reference, "--", *tiny[1])
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 2), result.stderr


@pytest.mark.parametrize("example", EXAMPLES[:2], indirect=True)
def test_a_run_loaded_in_python_predicts_what_the_command_prints(example, tiny, reference, capsys):
    predict = importlib.import_module(f"{example}.predict")
    capsys.readouterr()
    predict.main(flags("--run", reference, "--", *tiny[1]))
    run = predict.TrainedRun(str(reference))
    assert run.predict(tiny[1]) == capsys.readouterr().out.splitlines()
    assert run.predict([]) == []
    with pytest.raises(UserError, match="takes a list"):
        run.predict(tiny[1][0])


@pytest.mark.parametrize("example", EXAMPLES[2:], indirect=True)
def test_a_run_loaded_in_python_gives_records_their_targets_on_the_datas_scale(example, reference):
    run = TrainedRun(reference)
    record = (2, 1, [0, 1], 0.69, np.array([0.5, 0.5])), None
    assert 5 < run.predict([record])[0].item() < 25  # the targets are 0 to 29
    with pytest.raises(UserError, match="record 1: 2 ids but 1 weights"):
        run.predict([record, ((2, 1, [0, 1], 0.0, [1.0]), None)])


@slow_but_for_records
def test_a_mistake_ends_in_a_short_message(example):
    result = command(f"{example}.data", "no-such-file")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "error: no-such-file doesn't exist. Check the path.\n"


@pytest.mark.parametrize(
    "option", [["--collatekit"], pytest.param(["--num-workers", 2], marks=pytest.mark.slow)]
)
def test_either_collate_and_workers_give_the_same_losses(
    example, tiny, reference, tmp_path, option
):
    train(example, *tiny[0], "--batch-size", 4, "--out", tmp_path, *option)
    assert losses_of(tmp_path) == pytest.approx(losses_of(reference), rel=1e-5)
    assert metrics_of(tmp_path)["padding_fraction"] == metrics_of(reference)["padding_fraction"]


@slow_but_for_records
def test_mixed_precision_gives_nearly_the_same_losses(example, tiny, reference, tmp_path):
    train(example, *tiny[0], "--batch-size", 4, "--out", tmp_path, "--amp")
    assert losses_of(tmp_path) == pytest.approx(losses_of(reference), rel=0.05)
    assert losses_of(tmp_path) != pytest.approx(losses_of(reference), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("example", ["seq2seq_translation"], indirect=True)
def test_mixed_precision_runs_on_a_cpu_without_bfloat16(example, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    result = command(f"{example}.fixed", *tiny[0], "--out", tmp_path, "--amp", "--device", "cpu")
    assert result.returncode == 0, result.stderr


def test_bucketing_saves_padding_and_a_budget_works(example, tiny, tmp_path):
    padding = {}
    for name, option in (
        ("random", ["--no-bucket"]),
        ("budget", ["--budget", 200 if example != "sparse_tuples" else 20]),
    ):
        train(
            example, *tiny[0], "--epochs", 1, "--strategy", "pad", "--out", tmp_path / name, *option
        )
        padding[name] = metrics_of(tmp_path / name)["padding_fraction"]
    assert padding["budget"] < padding["random"]


@slow_but_for_records
def test_a_killed_run_resumes_to_the_weights_of_one_never_stopped(example, tiny, tmp_path):
    killed, straight = tmp_path / "killed", tmp_path / "straight"
    options = [*tiny[0], "--batch-size", "4"]
    argv = [sys.executable, "-m", f"{example}.fixed", *options, "--epochs", "9999", "--out", killed]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not (killed / "history.csv").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    epochs = len(checkpoint_of(killed)["training"]["history"]) + 2
    train(example, "--resume", "--epochs", epochs, "--out", killed)
    train(example, *options, "--epochs", epochs, "--out", straight)
    weights = [checkpoint_of(folder)["training"]["weights"] for folder in (killed, straight)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert metrics_of(killed)["test"] == metrics_of(straight)["test"]


def test_the_flags_are_the_same_in_every_example(example):
    args = importlib.import_module(f"{example}.fixed").Args
    assert {field.name for field in dataclasses.fields(args)} >= set(SHARED_FLAGS.split())

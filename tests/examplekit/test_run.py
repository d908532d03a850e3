"""Run folders and resuming, through the quickest example."""

import errno
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from examplekit import ranks, run_folder
from examplekit.args import TrainArgs
from examplekit.batching import batch_sampler
from examplekit.errors import UserError
from examplekit.run import Run
from seq2seq_translation import predict as translate
from sparse_tuples import fixed, predict
from sparse_tuples.collate import collate
from sparse_tuples.data import records
from sparse_tuples.fixed import main
from tests.helpers import ROOT, checkpoint_of, flags, losses_of, metrics_of

SIX_RECORDS = ROOT / "sparse_tuples" / "six_records.txt"
QUICK = "--data", SIX_RECORDS, "--batch-size", 2, "--seed", 3


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    main(flags(*QUICK, "--epochs", 3, "--out", folder))
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def assert_same_weights(first, second):
    for name in ("weights", "average_weights", "best_weights"):
        pair = [checkpoint_of(folder)["training"][name] for folder in (first, second)]
        torch.testing.assert_close(*pair, rtol=0, atol=0)
    assert losses_of(first) == losses_of(second)


@pytest.mark.parametrize("fatal_write", [1, 2, 3, 4, 7, 8])
def test_a_run_that_dies_in_any_write_resumes_to_the_same_weights(
    finished, tmp_path, monkeypatch, fatal_write
):
    writes, replace = iter(range(1, 99)), Path.replace

    def die_before_replacing(partial, target):
        if next(writes) == fatal_write:
            partial.write_bytes(b"cut short")
            raise KeyboardInterrupt
        replace(partial, target)

    monkeypatch.setattr(Path, "replace", die_before_replacing)
    command = flags(*QUICK, "--epochs", 3, "--out", tmp_path)
    with pytest.raises(KeyboardInterrupt):
        main(command)
    main([*command, "--resume"])
    assert_same_weights(tmp_path, finished)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(run_folder.RUN_FILES)


def test_a_finished_run_goes_on_for_more_epochs_with_its_saved_flags(finished, tmp_path):
    main(flags(*QUICK, "--epochs", 1, "--out", tmp_path))
    main(flags("--resume", "--epochs", 3, "--out", tmp_path))
    assert_same_weights(tmp_path, finished)


def test_another_seed_gives_another_run(finished, tmp_path):
    main(flags(*QUICK, "--seed", 4, "--epochs", 3, "--out", tmp_path))
    assert losses_of(tmp_path) != losses_of(finished)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ([], "holds a run already"),
        (["--resume", "--lr", 0.5], "has --lr 0.002, not 0.5"),
        (["--resume", "--epochs", 2], "3 epochs already"),
        (["--resume", "--data", "other.svm"], "data differs"),
        (["--overwrite", "--data", "missing.svm"], "doesn't exist"),
        (["--overwrite", "--resume"], "exclude each other"),
        (["--overwrite", "--budget", 9, "--batch-size", 2], "exclude each other"),
        (["--overwrite", "--epochs", 0], "--epochs must be at least 1"),
        (["--overwrite", "--lr", "nan"], "--lr must be a positive"),
        (["--overwrite", "--device", "abacus"], "--device abacus"),
    ],
)
def test_a_refused_command_leaves_the_run_as_it_was(run, monkeypatch, options, words):
    monkeypatch.chdir(run.parent)
    Path("other.svm").write_text("1 1:1\n2 2:1\n3 3:1\n")
    before = {path: path.read_bytes() for path in run.iterdir()}
    with pytest.raises(UserError, match=words):
        main(flags("--out", run, *options))
    assert {path: path.read_bytes() for path in run.iterdir()} == before


def test_overwrite_replaces_the_run_and_keeps_other_files(run):
    (run / "notes.txt").write_text("mine")
    main(flags(*QUICK, "--epochs", 1, "--out", run, "--overwrite"))
    assert len(losses_of(run)) == 1
    assert (run / "notes.txt").read_text() == "mine"


def test_overwrite_keeps_the_old_run_until_the_new_one_has_an_epoch(run):
    before = {name: (run / name).read_bytes() for name in run_folder.RUN_FILES}
    with pytest.raises(UserError, match="in epoch 1"):
        main(flags(*QUICK, "--lr", 1e30, "--out", run, "--overwrite"))
    assert {name: (run / name).read_bytes() for name in before} == before


def test_without_out_each_run_gets_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {run_folder.create_folder(None, "example") for _ in range(3)}
    assert len(folders) == 3
    assert folders == set(Path("runs").iterdir())


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    with pytest.raises(UserError, match="isn't finite"):
        main(flags(*QUICK, "--lr", 1e30, "--out", tmp_path))
    assert all(w.isfinite().all() for w in checkpoint_of(tmp_path)["training"]["weights"].values())
    assert not (tmp_path / "metrics.json").exists()


def test_a_checkpoint_that_cannot_be_used_says_why(run):
    path, command = run / "checkpoint.pt", flags("--run", run, SIX_RECORDS)
    content, raw = checkpoint_of(run), path.read_bytes()
    with pytest.raises(UserError, match="is a run of sparse_tuples"):
        translate.main(command)
    torch.save(content | {"version": 99}, path)
    with pytest.raises(UserError, match="format version 99"):
        predict.main(command)
    middle = len(raw) // 2
    for damaged in (raw[:middle], raw[:middle] + b"\xff" * 512 + raw[middle + 512 :]):
        path.write_bytes(damaged)
        with pytest.raises(UserError, match="damaged"):
            predict.main(command)
    torch.save(content | {"code": shutil.Error()}, path)  # only full unpickling would load it
    with pytest.raises(UserError, match="isn't from this project"):
        predict.main(command)


@pytest.mark.parametrize("switch", ["--amp", "--no-bucket"])
def test_a_switch_may_be_given_again_or_left_out_on_resuming(tmp_path, switch):
    main(command := flags(*QUICK, switch, "--epochs", 1, "--out", tmp_path))
    main([*command, "--resume", "--epochs", "2"])
    main(flags("--out", tmp_path, "--resume", "--epochs", 3))
    assert len(losses_of(tmp_path)) == 3


def test_the_last_bit_of_a_logarithm_does_not_stop_a_resume(tmp_path, monkeypatch):
    (data := tmp_path / "a.svm").write_text("".join(f"{n} 1:{n + 1} 2:3\n" for n in range(9)))
    main(flags("--data", data, "--epochs", 1, "--out", tmp_path))
    entropy = records.entropy
    monkeypatch.setattr(records, "entropy", lambda weights: math.nextafter(entropy(weights), 9))
    main(flags("--out", tmp_path, "--resume", "--epochs", 2))
    assert len(losses_of(tmp_path)) == 2


def test_resuming_without_a_checkpoint_neither_guesses_the_data_nor_overwrites(tmp_path):
    with pytest.raises(UserError, match="no saved flags"):
        main(flags("--out", tmp_path, "--resume", "--epochs", 1))
    (tmp_path / "history.csv").write_text("mine")
    with pytest.raises(UserError, match=r"holds history\.csv, but no checkpoint"):
        main(flags(*QUICK, "--out", tmp_path, "--resume"))
    assert (tmp_path / "history.csv").read_text() == "mine"


def fail_to_replace(monkeypatch, name, error):
    def replace(partial, target, original=Path.replace):
        if target.name == name:
            raise error
        original(partial, target)

    monkeypatch.setattr(Path, "replace", replace)


@pytest.mark.parametrize("way", ["--overwrite", "--resume"])
def test_a_full_disk_is_named_and_costs_no_finished_run(run, monkeypatch, way):
    before = {path: path.read_bytes() for path in run.iterdir()}
    fail_to_replace(monkeypatch, "checkpoint.pt", OSError(errno.ENOSPC, "No space left"))
    with pytest.raises(UserError, match=r"checkpoint\.pt can't be written \(No space left"):
        main(flags(*QUICK, "--out", run, way))
    assert {path: path.read_bytes() for path in run.iterdir()} == before


@pytest.mark.parametrize("name", ["history.csv", "curves.png"])
def test_a_file_that_is_open_in_another_program_does_not_end_the_run(tmp_path, monkeypatch, name):
    fail_to_replace(monkeypatch, name, PermissionError(errno.EACCES, "Access is denied"))
    main(flags(*QUICK, "--epochs", 2, "--out", tmp_path))
    assert {path.name for path in tmp_path.iterdir()} == set(run_folder.RUN_FILES) - {name}


@pytest.mark.parametrize("content", [{"version": 1}, {"version": "1.0"}, {"version": 7}, [1]])
def test_a_foreign_checkpoint_is_called_that(tmp_path, content):
    torch.save(content, tmp_path / "checkpoint.pt")
    with pytest.raises(UserError, match="isn't from this project"):
        main(flags("--out", tmp_path, "--resume"))


@pytest.mark.skipif(sys.platform == "win32", reason="signals a process group")
def test_a_second_run_is_refused_and_ctrl_c_with_workers_is_one_line(tmp_path):
    options = flags(*QUICK, "--epochs", 9999, "--num-workers", 2, "--out", tmp_path)
    argv = [sys.executable, "-m", "sparse_tuples.fixed", *options]
    with subprocess.Popen(
        argv,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # `pytest &` ignores it
    ) as first:
        try:
            while not (tmp_path / "history.csv").exists():
                assert first.poll() is None
                time.sleep(0.01)
            for way in ("--resume", "--overwrite"):
                with pytest.raises(UserError, match="Another run is writing"):
                    main([*options, way])
        finally:
            os.killpg(first.pid, signal.SIGINT)
        messages = first.communicate(timeout=60)[1]
    assert (first.returncode, messages.splitlines()[-1]) == (130, "stopped"), messages[-2000:]
    assert "Traceback" not in messages
    main(flags("--out", tmp_path, "--resume", "--epochs", len(losses_of(tmp_path)) + 2))


INTERRUPTED = """
import os, signal, time
from examplekit.errors import run_command

def ctrl_c(*_):
    signal.raise_signal(signal.SIGINT)

def in_a_finalizer():
    type("Loader", (), dict(__del__=ctrl_c))()

def in_fork_hooks():
    if os.fork() == 0:
        os._exit(0)

def in_a_half_built_loader():
    loader = type("Loader", (), dict(__del__=lambda self: self.workers))()
    ctrl_c()

def main():
    {where}()
    for _ in range(200):
        time.sleep(0.05)

signal.signal(signal.SIGINT, signal.default_int_handler)
os.register_at_fork(after_in_parent=ctrl_c, after_in_child=ctrl_c)
run_command(main)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="forks")
@pytest.mark.parametrize("where", ["in_a_finalizer", "in_fork_hooks", "in_a_half_built_loader"])
def test_ctrl_c_is_one_line_wherever_it_lands(where):
    argv = [sys.executable, "-W", "ignore", "-c", INTERRUPTED.format(where=where)]
    done = subprocess.run(argv, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr.strip()) == (130, "stopped")


@pytest.mark.parametrize("no_bucket", [False, True])
@pytest.mark.parametrize(("usual", "huge"), [((32, 30), (3000, 4000)), ((12, 14), (990, 990))])
def test_an_outlier_gets_a_batch_of_its_own(usual, huge, no_bucket):
    batches = list(batch_sampler(TrainArgs(no_bucket=no_bucket), [huge] + [usual] * 80, True, sum))
    assert [0] in batches
    assert sorted(map(len, batches))[-2:] == [32, 32]


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "mps"])
def test_more_processes_than_devices_are_refused(monkeypatch, device):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    with pytest.raises(UserError, match="--nproc-per-node, or use --device cpu"):
        ranks.join(torch.device(device))


def test_a_run_that_is_given_no_optimizer_trains_as_the_examples_do(tmp_path, monkeypatch):
    main(flags(*QUICK, "--epochs", 2, "--out", tmp_path / "given"))
    start = Run.start
    monkeypatch.setattr(Run, "start", lambda *arguments: start(*arguments[:-1]))
    main(flags(*QUICK, "--epochs", 2, "--out", tmp_path / "default"))
    assert losses_of(tmp_path / "default") == losses_of(tmp_path / "given")


def test_a_copy_of_fixed_py_may_use_a_plain_loader_that_drops_samples(tmp_path, monkeypatch):
    def plain(dataset, args, training=False):
        return DataLoader(dataset, 3, shuffle=True, drop_last=True, collate_fn=collate)

    monkeypatch.setattr(fixed, "make_loader", plain)
    main(flags(*QUICK, "--epochs", 1, "--out", tmp_path))
    test = fixed.load_splits(fixed.Args(data=str(SIX_RECORDS), seed=3)).test
    predictions = torch.stack(predict.TrainedRun(tmp_path).predict(test))
    error = (predictions - collate(test)["target"]).abs().mean().item()
    assert len(test) == 1  # which the loader drops
    assert metrics_of(tmp_path)["test"]["mae"] == pytest.approx(error, rel=1e-5)


def test_a_run_is_not_resumed_with_another_optimizer(tmp_path, monkeypatch):
    main(flags(*QUICK, "--epochs", 1, "--out", tmp_path))
    monkeypatch.setattr(torch.optim, "AdamW", torch.optim.SGD)
    with pytest.raises(UserError, match="trained with AdamW, not SGD"):
        main(flags("--out", tmp_path, "--resume", "--epochs", 2))

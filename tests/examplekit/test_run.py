"""Run folders and resuming, through the quickest example."""

import shutil
from pathlib import Path

import pytest
import torch

from examplekit import run_folder
from examplekit.errors import UserError
from seq2seq_translation import predict as translate
from sparse_tuples import predict
from sparse_tuples.fixed import main
from tests.helpers import ROOT, checkpoint_of, flags, losses_of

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
        (["--overwrite", "--plain", "--strategy", "pad"], "--plain uses collate.py"),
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


def test_without_out_each_run_gets_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {run_folder.create_folder(None, "example", overwrite=False) for _ in range(3)}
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

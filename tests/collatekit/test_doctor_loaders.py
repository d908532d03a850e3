"""The doctor runs the user's own loader, also from inside an unchanged script."""

import multiprocessing
import sys
from contextlib import redirect_stdout

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data
from torch.utils.data import DataLoader

from collatekit import BucketBatchSampler, BucketStream, Pad, diagnose
from collatekit.__main__ import main

ROWS = [torch.ones(2 + n % 5) for n in range(40)]


def only_problem(loader):
    diagnosis = diagnose(loader)
    assert "No problems" not in str(diagnosis)
    [problem] = diagnosis.problems
    return problem


def test_the_translation_bug_is_found_and_its_indices_reproduce_it():
    rows = [row[None] for row in ROWS]
    problem = only_problem(DataLoader(rows, 4, shuffle=True, collate_fn=pad_sequence))
    assert "pad_sequence raises RuntimeError: The size of tensor a" in problem.description
    assert len(problem.indices) == 2
    with pytest.raises(RuntimeError, match="must match"):
        pad_sequence([rows[index] for index in problem.indices])


def test_the_loaders_own_batch_size_decides():
    assert diagnose(DataLoader(ROWS, 1)).problems == []
    assert "stack expects" in only_problem(DataLoader(ROWS, 2)).description


def test_samples_that_fail_alone_are_all_named():
    def collate(samples):
        return [1 / sample for sample in samples]

    numbers = [int(index not in (3, 29)) for index in range(40)]
    assert only_problem(DataLoader(numbers, 8, collate_fn=collate)).indices == [3, 29]


def test_a_sample_that_cannot_be_loaded_is_reported_once():
    dataset = data.Subset(ROWS, [0, 1, 99, 3])
    assert only_problem(DataLoader(dataset, 2, collate_fn=Pad())).indices == [2]


class OnDevice:
    def __init__(self, samples):
        self.x = pad_sequence(samples).to("meta")


def fails_in_a_worker(samples):
    assert data.get_worker_info() is None, "not here"
    return pad_sequence(samples)


def buckets(count, **options):
    return BucketBatchSampler([len(row) for row in (ROWS * 2)[:count]], batch_size=4, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"collate_fn": lambda rows: {"x": Pad()(rows).to("meta")}}, "puts the batch on meta"),
        ({"collate_fn": OnDevice}, "puts the batch on meta"),
        (
            {"collate_fn": lambda rows: 0, "num_workers": 1, "multiprocessing_context": "spawn"},
            "collate_fn can't be pickled",
        ),
        ({"collate_fn": lambda rows: lambda: 0, "num_workers": 1}, "wait for ever"),
        ({"collate_fn": fails_in_a_worker, "num_workers": 1}, "AssertionError: not here"),
        ({"batch_sampler": buckets(20)}, "never draws a sample past 19"),
        ({"batch_sampler": buckets(39)}, "never draws a sample past 38"),
        ({"batch_sampler": buckets(20, world_size=2)}, "never draws"),
        ({"sampler": data.WeightedRandomSampler([1] * 20, 20)}, "never draws"),
        ({"batch_sampler": buckets(50)}, "asks for sample 49"),
        ({"sampler": buckets(40)}, "batch_sampler="),
        ({"sampler": buckets(40), "batch_size": None}, "batch_sampler="),
        ({"batch_sampler": range(40)}, "single indices"),
        ({"batch_size": 64, "drop_last": True}, "no batch"),
    ],
)
def test_a_loader_that_would_fail_or_lose_samples_is_a_problem(options, words):
    loader = DataLoader(
        data.ConcatDataset([ROWS[:20], ROWS[20:]]), **{"collate_fn": Pad()} | options
    )
    assert words in str(only_problem(loader))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 7, "drop_last": True},
        {"batch_size": 7, "shuffle": True, "num_workers": 2},
        {"batch_sampler": buckets(40)},
        {"batch_sampler": buckets(40, world_size=3, shuffle=False)},
        {"sampler": data.DistributedSampler(ROWS, 4, 0, shuffle=False)},
        {"sampler": data.SubsetRandomSampler(range(30))},
        {"sampler": data.RandomSampler(ROWS, num_samples=3)},
        {"sampler": data.WeightedRandomSampler([1] * 40, 40)},
    ],
)
def test_a_sound_loader_passes_and_is_left_as_it_was(options):
    loader, state = DataLoader(ROWS, collate_fn=Pad(), **options), torch.get_rng_state()
    report = str(diagnose(loader))
    assert "Problems" not in report
    assert report.startswith(f"Loader: {len(loader)} of {len(loader)} batches collate.")
    assert ("Not tried: workers" in report) == (loader.num_workers == 0)
    assert torch.equal(state, torch.get_rng_state())
    if "batch_sampler" in options:
        assert loader.batch_sampler.state_dict()["epoch"] == 0


def test_no_worker_outlives_a_trial_that_fails():
    before = multiprocessing.active_children()
    only_problem(DataLoader(ROWS, 4, collate_fn=fails_in_a_worker, num_workers=1))
    assert set(multiprocessing.active_children()) <= set(before)


def test_the_report_says_what_was_not_tried():
    assert "Not tried: your own loader" in str(diagnose(ROWS))
    some = diagnose(DataLoader(ROWS, 4, collate_fn=Pad()), max_samples=8)
    assert "2 of 2 batches" in str(some)
    assert "Not tried: the other batches" in str(some)


class Unshared(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS)


def test_streams_are_collated_as_they_are_read():
    assert only_problem(DataLoader(Unshared(), 4)).indices == [0, 1]
    twice = DataLoader(Unshared(), 4, collate_fn=Pad(), num_workers=2)
    assert "once per worker" in str(only_problem(twice))
    once = diagnose(DataLoader(BucketStream(iter(ROWS), len, batch_size=4), None, collate_fn=Pad()))
    assert (once.problems, once.samples_read, repr(once.collate)) == ([], 40, "Collate(Pad())")


NO_GUARD = """
import torch
from helper import rows
try:
    for batch in torch.utils.data.DataLoader(rows, 2):
        pass
except BaseException:
    pass
finally:
    open("trained", "w")
"""
WITH_ARGPARSE = """
import argparse, torch
from helper import rows
def collate(samples):
    return torch.nn.utils.rnn.pad_sequence([sample["शब्द"] for sample in samples])
class Own(torch.utils.data.DataLoader):
    def __iter__(self):
        return iter([])
if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--all", type=int, required=True)
    list(torch.utils.data.DataLoader([1, 2]))
    list(Own(rows[: parser.parse_args().all], 2, collate_fn=collate))
    open("trained", "w")
"""
WITH_LIGHTNING = """
import lightning, torch
from helper import rows
class Module(lightning.LightningModule):
    def training_step(self, batch, _):
        open("trained", "w")
    def configure_optimizers(self):
        return None
trainer = lightning.Trainer(accelerator="cpu", logger=False, max_epochs=1)
trainer.fit(Module(), torch.utils.data.DataLoader(rows, 2))
"""


@pytest.mark.parametrize(
    ("script", "arguments", "code", "words"),
    [
        (NO_GUARD, "-- train.py", 1, "samples 0, 1: the loader's default_collate raises"),
        (WITH_ARGPARSE, "--loader 2 -- python -m train --all 3", 0, "Read all 3 samples"),
        pytest.param(WITH_LIGHTNING, "-- train.py", 1, "stack expects", marks=pytest.mark.slow),
    ],
    ids=["no guard", "argparse", "lightning"],
)
def test_a_script_is_stopped_at_its_loader(tmp_path, monkeypatch, script, arguments, code, words):
    if "lightning" in script:
        pytest.importorskip("lightning")
    (tmp_path / "train.py").write_text(script, "utf-8")
    rows = "import torch\nrows = [{'शब्द': torch.ones(n)} for n in (1, 2, 3, 4)]"
    (tmp_path / "helper.py").write_text(rows, "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # a console that can't show the field's name
    with (tmp_path / "report").open("w", encoding="cp1252") as console, redirect_stdout(console):
        assert main(["doctor", "--no-model", *arguments.split()]) == code
    report = (tmp_path / "report").read_text("cp1252")
    assert words in report
    assert not (tmp_path / "trained").exists()
    if code:
        advised = eval(report.rpartition("collate_fn = ")[2], {"Collate": dict, "Pad": Pad})
        assert advised == {"शब्द": Pad()}


def test_what_cannot_be_examined_points_to_the_other_ways(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (script := tmp_path / "needs_flags.py").write_text("raise SystemExit(3)")
    for words in ([f"{script}:data"], [str(script)], []):
        assert main(["doctor", *words]) == 2
        assert "doctor -- SCRIPT [ARGS...]\nOr call collatekit.diagnose" in capsys.readouterr().err
    assert main(["doctor", "--", str(script)]) == 2
    assert "before it iterated a DataLoader: it fails at" in capsys.readouterr().err

import collections
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import ones, tensor
from torch.utils.data import DataLoader, IterableDataset

from collatekit import Collate, CollateError, diagnose
from collatekit.__main__ import main
from image_variable_size.broken import two_samples
from seq2seq_translation.broken import sentence_pairs
from sparse_tuples.broken import six_records

from .helpers import Encoding, Item, slow

RGB = [ones(3, 5 + i, 20 - i) for i in range(8)]


def pasted(diagnosis):
    """Run the lines that the report ends with, as a user would."""
    names = {}
    exec(str(diagnosis).rpartition("se:\n")[2], names)
    return names["collate_fn"]


@pytest.mark.parametrize(
    ("samples", "rules"),
    [
        (two_samples(), "{'x': Pad(dims=(1, 2), permute=(2, 0, 1))}"),
        (sentence_pairs(), "{'input': Pad(dims=1), 'output': Pad(dims=1)}"),
        (
            six_records(),
            "{'0.2': Pad(dtype=torch.int64), '0.4': Pad(dtype=torch.float32), "
            "1: Stack(dtype=torch.float32)}",
        ),
        ([(ones(3, 2, 4), 0), (ones(3, 3, 2), 1)], "{0: Pad(dims=(1, 2))}"),
        ([Image.new("RGB", (4, n)) for n in (2, 5)], "Pad(dims=(1, 2))"),
        ([tensor([1, 2, 3]), tensor([4])], "Pad()"),
        ([tensor([1] * 128)] * 20 + [tensor([4])], "Pad()"),
        ([ones(n, 4) for n in (1, 2, 1)], "Pad()"),
        ([ones(2, 3), ones(2, 1)], "Pad(dims=1)"),
        ([{"i": tensor([])}, {"i": tensor([7])}], "{'i': Pad(dtype=torch.int64)}"),
        ([{"o": [{"box": [0, 1], "cls": 3}] * n} for n in (1, 0, 2)], "{'o': Pack(Collate())}"),
        ([{"o": [{"ids": ones(n)}] * n} for n in (1, 2)], "{'o': Pack(Collate({'ids': Pad()}))}"),
        ([[[1, 2, 3], [4]], [[5, 6]]], "Pack(Pad(dtype=torch.int64))"),
        ([{"b": [[0, 1]] * n} for n in (1, 2)], "{'b': Pad(dtype=torch.int64)}"),
        ([{"t": (1, 2)}, {"t": (3,)}], "{'t': Pad(dtype=torch.int64)}"),
        ([("a", "b"), ("c",)], "Pack(Keep())"),
        ([Encoding({"a.b": tensor([[5] * n])}) for n in (2, 3)], "{('a.b',): Pad(dims=1)}"),
        ([tensor([1, 2]), tensor([0.5, 1.5])], "Stack(dtype=torch.float32)"),
        ([{"time": 1.7e9 + i} for i in (0, 1)], "{'time': Stack(dtype=torch.float64)}"),
        ([np.array([1.5, True], object)] * 2, "Stack(dtype=torch.float32)"),
        ([[tensor([i]) for i in range(100)]] * 2, "Stack()"),
        ([{"tags": ["a"] * n, "file": Path("a"), "note": None, "y": 0.5} for n in (0, 2)], ""),
        ([(1, 2), (1, 0.5)], "{1: Stack(dtype=torch.float32)}"),
        ([pd.Series({"a": 1, "b": "x"})] * 2, ""),
    ],
)
def test_the_printed_collate_works_when_pasted(samples, rules):
    diagnosis = diagnose(samples)
    assert diagnosis.problems == []
    assert repr(pasted(diagnosis)) == repr(diagnosis.collate) == f"Collate({rules})"
    for batch_size in (1, len(samples)):
        assert list(DataLoader(samples, batch_size, collate_fn=pasted(diagnosis)))


@pytest.mark.parametrize(
    ("samples", "indices", "words"),
    [
        ([*RGB, ones(1, 9, 9)], [8], "convert('RGB')"),
        ([*RGB, ones(9, 9)], [8], "convert('RGB')"),
        ([ones(1, 2, 2), ones(3, 2, 2)], [0], "convert('RGB')"),
        ([x.permute(1, 2, 0) for x in [ones(4, 9, 9), *RGB]], [0], "convert('RGB')"),
        ([np.ones((4, 5, 3)), np.ones((3, 4, 5))], [0], "permutation"),
        ([ones(128, 5 + i, 20 - i) for i in range(8)] + [ones(127, 9, 9)], [8], "channels"),
        ([ones(128, 9, 9)] * 8 + [ones(64, 9, 9)], [8], "channels"),
        ([ones(2, 900), ones(2, 800), ones(1, 700)], [2], "channels"),
        ([ones(5 + n, 80) for n in range(8)] + [ones(6, 40)], [8], "features"),
        ([{"x": 1, "w": 2}, {"x": 1}, {"x": 1, "w": 2}], [1], "'w' is missing"),
        ([{"x": 1}, {"x": 1, "w": 2}, {"x": 1}], [1], "has the key 'w'"),
        ([{"y": 1}, {"y": None}], [1], "is None"),
        ([{"y": 1}, {"y": "1"}, {"y": 2}], [1], "of type str"),
        ([tensor([1]), None, tensor([2])], [1], "skip_none"),
        ([ones(2), tensor([1, torch.nan])], [1], "NaN"),
        ([{"x": [1.0]}, {"x": [float("inf")]}], [1], "infinity"),
        ([tensor([-100, 1]), tensor([-100, -100])], [1], "no target"),
        ([ones(1, device="meta")], [0], "to_device"),
        ([{"x": 1}, {"x": 2**70}], [1], "64 bits"),
        ([collections.namedtuple("Local", "x")(1)], [0], "Local"),
        ([{"f": None}, {"f": lambda: 0}], [1], "module level"),
        (pd.DataFrame({"a": [1, 2]}), [0, 1], "iloc"),
        ([{"x": [ones(1), "name"] * 200}] * 2, [], "file descriptor"),
        ([], [], "empty"),
    ],
)
def test_what_no_rule_should_paper_over_is_listed_by_index(samples, indices, words):
    [problem] = diagnose(samples).problems
    assert problem.indices == indices
    assert words in str(problem)


def test_a_channel_dim_is_never_padded():
    samples = [ones(1, 2, 2), ones(3, 2, 2), ones(4, 2, 2), *RGB]
    diagnosis = diagnose(samples)
    assert diagnosis.fields[0].odd == [0, 2]
    with pytest.raises(CollateError, match="collatekit doctor"):
        diagnosis.collate(samples)
    assert diagnosis.collate(RGB).data.shape[1] == 3


@pytest.mark.parametrize(
    ("samples", "words"),
    [
        (two_samples(), "channels last"),
        (sentence_pairs(), "squeeze(0)"),
        ([{"boxes": tensor([])}] * 2, "reshape(-1, 4)"),
        ([Item(ones(2), 0)], "Give Item a pin_memory()"),
        ([[tensor([i]) for i in range(100)]], "file descriptor"),
    ],
)
def test_notes_say_what_else_to_mind(samples, words):
    assert words in str(diagnose(samples))


def test_the_table_gives_shapes_and_the_padding_that_bucketing_saves():
    [field] = diagnose([{"x": ones(n, 2)} for n in [1, 9] * 64], batch_size=32).fields
    assert (field.path, field.type, field.dtype, field.shape) == (
        "x",
        "Tensor",
        "float32",
        "[1..9, 2]",
    )
    assert (field.random_padding, field.bucketed_padding) == (pytest.approx(4 / 9), 0)


class Flaky:
    def __len__(self):
        return 5000

    def __getitem__(self, index):
        if index in (1234, 4321):
            raise OSError(f"can't open '{index}.png'")
        return [index] * (index % 3)


def test_it_carries_on_past_samples_that_raise_and_says_how_many_it_read():
    some, every = diagnose(Flaky(), max_samples=50), diagnose(Flaky(), max_samples=None)
    assert "Read 50 samples of 5,000" in str(some)
    assert "Read all 5,000 samples" in str(every)
    [problem] = every.problems
    assert problem.indices == [1234, 4321]
    assert "OSError: can't open '1234.png'" in str(problem)


def test_streams_endless_or_failing():
    class Stream(IterableDataset):
        def __init__(self, make):
            self.make = make

        def __iter__(self):
            return self.make()

    endless = diagnose(Stream(lambda: iter(lambda: [1], None)), max_samples=10)
    assert (endless.samples_read, endless.samples_in_all) == (10, None)
    goes_on = diagnose(Stream(lambda: map(int, "1x3")))
    assert (goes_on.samples_in_all, goes_on.problems[0].indices) == (3, [1])
    ends = diagnose(Stream(lambda: (int(text) for text in "1x3")))
    assert (ends.samples_read, ends.samples_in_all) == (2, None)
    assert "can't go on" in str(ends)
    assert "--all" not in str(ends)
    assert "--all" in str(endless)


def test_a_sample_that_contains_itself_is_a_problem():
    sample = {}
    sample["self"] = sample
    assert "contains itself" in str(diagnose([sample]).problems[0])


def test_every_collate_error_about_samples_points_to_the_doctor():
    with pytest.raises(CollateError, match="collatekit doctor"):
        Collate()([ones(1), ones(2)])


INSTALLED = [Path(sysconfig.get_path("scripts"), "collatekit")]


@pytest.mark.parametrize("command", [INSTALLED, *slow([sys.executable, "-m", "collatekit"])])
def test_the_command_finds_a_module_in_the_current_folder(tmp_path, command):
    (tmp_path / "mine.py").write_text("data = [[1]] * 2500 + [None]")
    argv = [*command, "doctor", "mine:data", "--all"]
    result = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 1
    assert "sample 2500: is None" in result.stdout
    assert "2,501/2,501" in result.stderr


@pytest.mark.parametrize(
    ("target", "code"),
    [
        ("sparse_tuples.broken:six_records", 0),
        ("{folder}/script.py:loader", 0),
        ("{folder}/script.py:missing", 2),
        ("{folder}/script.py:number", 2),
        ("no_such_module:data", 2),
        ("no_colon", 2),
    ],
)
def test_exit_codes(tmp_path, monkeypatch, capsys, target, code):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "script.py").write_text(
        "import torch\nloader = torch.utils.data.DataLoader([1])\nnumber = 1"
    )
    assert main(["doctor", target.format(folder=tmp_path)]) == code
    assert ("error: " in capsys.readouterr().err) == (code == 2)

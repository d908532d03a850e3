"""Structure, paths, and fields with no rule."""

import collections
import dataclasses
import datetime
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import tensor
from torch.utils.data import default_collate

import collatekit
from collatekit import Collate, CollateError, Keep, Pack, Pad, Padded, Resize, Stack, uncollate

from .helpers import Encoding, Item, Row, assert_refused, assert_same, assert_tensor


@pytest.mark.parametrize(
    "make",
    [
        lambda i: torch.full((2, 3), i / 2),
        lambda i: np.full(3, i, np.int16),
        lambda i: np.float64(i),
        lambda i: np.bool_(i),
        lambda i: i,
        lambda i: bool(i),
        lambda i: {"x": tensor(i), "meta": {"n": i, "pair": Row(np.ones(2), i)}},
        lambda i: [torch.ones(2), i],
        lambda i: [tensor([i]), tensor([i, i])],
    ],
)
def test_agrees_with_default_collate(make):
    samples = [make(i) for i in range(3)]
    assert_same(Collate()(samples), default_collate(samples))


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (lambda ids, y: {"ids": ids, "y": y}, "ids"),
        (lambda ids, y: (ids, y), 0),
        (lambda ids, y: [ids, y], "0"),
        (Row, "ids"),
        (Row, 0),
        (Item, "ids"),
        (lambda ids, y: Encoding(ids=ids, y=y), "ids"),
        (lambda ids, y: collections.OrderedDict(ids=ids, y=y), ("ids",)),
        (lambda ids, y: collections.defaultdict(list, ids=ids, y=y), "ids"),
        (lambda ids, y: types.MappingProxyType({"ids": ids, "y": y}), "ids"),
        (lambda ids, y: {"a": (y, {"b": [y, ids]})}, "a.1.b.1"),
        (lambda ids, y: {"a.b": ids, 3: y}, "a.b"),
        (lambda ids, y: {("k", 1): ids}, (("k", 1),)),
    ],
)
def test_the_batch_keeps_the_samples_structure(make, path):
    samples = [make(tensor([1, 2]), tensor(0)), make(tensor([3]), tensor(1))]
    batch = Collate({path: Pad()})(samples)
    assert type(batch) is type(samples[0])
    assert repr(uncollate(batch)) == repr(samples)


def test_a_dataclass_keeps_its_extra_attributes_and_is_not_validated_as_a_batch():
    @dataclasses.dataclass
    class Checked:
        ids: list

        def __post_init__(self):
            assert isinstance(self.ids, list)
            self.count = len(self.ids)

    assert Collate({"ids": Pad()})([Checked([1, 2]), Checked([3])]).count.tolist() == [2, 1]


def test_a_mapping_that_wraps_a_dict_is_not_overwritten():
    class Wrapper(collections.abc.Mapping):
        def __init__(self, x, y):
            self.inner = {"first": x, "second": y}

        __getitem__ = lambda self, key: self.inner[key]  # noqa: E731
        __iter__ = lambda self: iter(self.inner)  # noqa: E731
        __len__ = lambda self: 2  # noqa: E731

    samples = [Wrapper(1, 2), Wrapper(3, 4)]
    assert Collate()(samples)["first"].tolist() == [1, 3]
    assert samples[0]["first"] == 1


def test_a_list_sample_is_a_record_unless_it_is_numbers_of_one_type():
    assert Collate()([[1, 2], [3, 4]]).tolist() == [[1, 2], [3, 4]]
    assert_same(Collate()([[1, 0.5], [2, 1.5]]), [tensor([1, 2]), tensor([0.5, 1.5])])
    samples = [["a", ["x"]], ["b", ["y", "z"]]]
    assert Collate()(samples) == [["a", "b"], [["x"], ["y", "z"]]]
    assert uncollate(Collate()(samples)) == samples


def test_lists_of_tensors_and_nested_lists_are_stacked():
    batch = Collate()([{"a": [torch.ones(3)] * 2, "b": [[1, 2]]}] * 4)
    assert (batch["a"].shape, batch["b"].shape) == ((4, 2, 3), (4, 1, 2))


@pytest.mark.parametrize(
    "value",
    [datetime.date(2020, 1, 2), np.array(["a", "b"]), np.datetime64("2020"), b"x", None, {1}, []],
)
def test_values_that_are_not_numbers_are_kept(value):
    kept = Collate()([{"v": value}, {"v": value}])["v"]
    assert len(kept) == 2
    assert all(entry is value for entry in kept)


@pytest.mark.parametrize("to_sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors_stay_sparse(to_sparse):
    dense = [torch.eye(2), tensor([[0, 3], [0, 0]])]
    batch = Collate()([to_sparse(matrix) for matrix in dense])
    assert batch.is_sparse
    assert [sample.to_dense().tolist() for sample in uncollate(batch)] == [
        m.tolist() for m in dense
    ]
    assert_refused(Pad(), [to_sparse(matrix) for matrix in dense], "sparse")


def test_a_float_row_of_a_data_frame_stays_float64():
    table = pd.DataFrame({"time": [1.7e9 + 0.25]})
    assert_tensor(Collate()([table.iloc[0]])["time"], [1.7e9 + 0.25], torch.float64)


def test_the_kind_of_output_does_not_depend_on_the_batch():
    assert isinstance(Collate(Pad())([[1, 2], [3, 4]]), Padded)
    assert_refused(Collate(), [{"x": [1, 2]}, {"x": [3]}], "Collate({'x': Pad()})")
    assert_refused(Collate(), [{"x": [1, 2]}, {"x": []}], "empty", "Pad()")


@pytest.mark.parametrize(
    ("rules", "samples", "words"),
    [
        (
            {"token": Pad()},
            [{"tokens": [1]}],
            ["'token' matches no field", "did you mean 'tokens'"],
        ),
        ({"a.b": Pad()}, [{"a": tensor(1)}], ["'a.b' matches no field"]),
        ({2: Pad()}, [([1], 0)], ["2 matches no field"]),
        ({"a": Keep(), "a.b": Pad()}, [{"a": {"b": [1]}}], ["overlap"]),
        (None, [{"y": 1.0}, {"y": None}], ['field "y"', "sample 1 is None"]),
        (None, [{"y": [1, None]}], ["item 1 of sample 0 is None"]),
        (None, [{"y": 1}, {"y": "1"}], ["sample 0 is an int but sample 1 is a str"]),
        (None, [{"y": {"a": 1}}, {"y": None}], ["a dict", "None"]),
        (None, [{"y": (1, 2)}, {"y": (1,)}], ["2 items", "Pad(value=-100)"]),
        (None, [{"a": 1}, collections.defaultdict(int, b=1)], ["'a' is in sample 0"]),
        (None, [tensor([1]), torch.ones(1, device="meta")], ["meta", "to_device"]),
        (None, [tensor([[1, 2]]), tensor([1, 2])], ["stray leading"]),
        (None, [pd.Series([1, 2], index=["a", "a"])], ["two columns of one name"]),
        ({"x": lambda xs: Pad()(xs)}, [{"x": "a"}], ['field "x": sample 0 is a str']),
    ],
)
def test_errors_name_the_place_and_the_fix(rules, samples, words):
    assert_refused(Collate(rules), samples, *words)


def test_positions_in_errors_count_skipped_samples_and_packed_items():
    assert_refused(Collate(skip_none=True), [None, [1], [1, 2]], "sample 1 is [1] but sample 2")
    samples = [[{"a": 1}], [], [{"a": 2}, {}]]
    assert_refused(Collate(Pack(Collate())), samples, "missing from item 1 of sample 2")


def test_a_sample_that_contains_itself_is_refused():
    record, pair, through_list = {}, [], {}
    record.update(a=record, b=record)
    pair += [pair, pair]
    through_list["items"] = [1, through_list]
    for rules, sample in [(None, record), (None, pair), (Pad(), pair), (None, through_list)]:
        assert_refused(Collate(rules), [sample], "contains itself")


def test_deep_and_shared_parts_are_not_mistaken_for_a_cycle():
    sample = 1
    for _ in range(150):
        sample = {"a": sample}
    shared = {"name": "x"}
    assert Collate()([{"deep": sample, "twice": [shared, shared]}])["twice"] == [[shared, shared]]


@pytest.mark.parametrize("rules", [Pad, {"x": Pad}, {"x": "pad"}])
def test_a_rule_that_is_no_rule_is_refused_at_once(rules):
    with pytest.raises(CollateError, match="Fix"):
        Collate(rules)


def test_the_repr_is_the_call():
    collate = Collate(
        {"a": Pad(-1, dims=(0, 1)), 0: Pack(Keep()), "b": Resize(8), "c": Stack(torch.half)},
        skip_none=True,
    )
    assert repr(collate) == (
        "Collate({'a': Pad(value=-1, dims=(0, 1)), 0: Pack(Keep()), 'b': Resize(8), "
        "'c': Stack(dtype=torch.float16)}, skip_none=True)"
    )


def test_a_copy_of_the_folder_works_under_another_name_and_loads_no_optional_package(tmp_path):
    shutil.copytree(Path(collatekit.__file__).parent, tmp_path / "vendored")
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['collatekit', 'pandas', 'PIL']))\n"
        "from vendored import Collate, Pad\n"
        "assert 'pyarrow' not in sys.modules\n"
        "print(Collate({'x': Pad()})([{'x': [1], 'p': 1j}, {'x': [], 'p': 1}])['x'].data.tolist())"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert output.strip() == "[[1], [0]]"

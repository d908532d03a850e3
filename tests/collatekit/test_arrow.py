import copy
import json
import pickle
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader, Subset, default_collate

from collatekit import Collate, CollateError, Keep, Pack, Pad, Stack, arrow
from collatekit.arrow import ArrowDataset

from .helpers import assert_same

RAGGED = [[1, 2, 3], [], [4], [5, 6], [], [7, 8]]
COLUMNS = {
    "ints": pa.array(RAGGED, pa.list_(pa.int32())),
    "large": pa.array(RAGGED, pa.large_list(pa.uint64())),
    "floats": pa.array([[x / 3 for x in row] for row in RAGGED]),
    "halves": pa.array(RAGGED, pa.list_(pa.float32())),
    "fixed": pa.array([[i, 0.5] for i in range(6)], pa.list_(pa.float64(), 2)),
    "scalar": pa.array([0.1, 1e300, 2, 3, 4, 5]),
    "flag": pa.array([True, False] * 3),
    "text": pa.array(list("abcdef")),
    "missing": pa.array([[1], None, [None], [2], [3], [4]]),
    "nested": pa.array([[row, [9]] for row in RAGGED]),
    "struct": pa.array([{"a": i} for i in range(6)]),
}
RULES = [None, Pad(-1), Pad(side="left", dtype=torch.uint8), Pack(), Pack(dtype=torch.float64)]
RULES += [Stack(torch.float32), Keep(), Pack(Pad()), len]
TABLE = pa.table({"ids": COLUMNS["ints"], "row": range(6)})


def outcome(collate, samples):
    try:
        leaves, structure = tree_flatten(collate(samples))
    except CollateError as error:
        return str(error)
    return [leaves, str(structure)]


@pytest.mark.parametrize("name", COLUMNS)
@given(
    st.sampled_from(RULES), st.lists(st.integers(-6, 5), min_size=1, max_size=5), st.integers(1, 6)
)
def test_columns_give_the_batch_or_the_error_that_rows_give(name, rule, indices, chunk):
    table = pa.Table.from_batches(pa.table({"x": COLUMNS[name]}).to_batches(chunk))
    collate, rows = Collate({"x": rule} if rule else None), table.to_pylist()
    fast = outcome(collate, ArrowDataset(table).__getitems__(indices))
    assert_same(fast, outcome(collate, [rows[index] for index in indices]))
    assert rule != Keep() or not isinstance(fast, str), "Keep() takes any column"


def test_no_python_runs_per_sample(monkeypatch):
    monkeypatch.delattr(arrow._Rows, "values")
    [batch] = DataLoader(ArrowDataset(TABLE), 6, collate_fn=Collate({"ids": Pack()}))
    assert batch["ids"].offsets.tolist() == [0, 3, 3, 4, 6, 6, 8]


def test_any_other_collate_function_sees_samples():
    dataset = ArrowDataset(TABLE.select(["row"]))
    [batch] = DataLoader(Subset(dataset, [4, 1]), 2, collate_fn=default_collate)
    assert batch["row"].tolist() == [4, 1]
    assert list(dataset) == list(dataset.__getitems__(range(6))) == [{"row": i} for i in range(6)]


def test_a_subclass_that_changes_its_samples_is_obeyed():
    class Doubled(ArrowDataset):
        def __getitem__(self, index):
            return 2 * super().__getitem__(index)["row"]

    assert next(iter(DataLoader(Doubled(TABLE), 3))).tolist() == [0, 2, 4]


def write_stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=4)


@pytest.mark.parametrize(
    "write", [pyarrow.parquet.write_table, pyarrow.feather.write_feather, write_stream]
)
def test_files_are_read_and_reopened_by_a_worker(tmp_path, write):
    write(TABLE, str(tmp_path / "table"))
    dataset = pickle.loads(pickle.dumps(ArrowDataset(tmp_path / "table")))
    assert dataset.lengths("ids").tolist() == [3, 0, 1, 2, 0, 2]
    [batch] = DataLoader(dataset, 6, collate_fn=Collate({"ids": Pad()}), num_workers=1)
    assert [row.tolist() for row in batch["ids"].unbind()] == RAGGED


def test_an_arrow_file_is_mapped_and_not_loaded(tmp_path):
    table, path = pa.table({"ids": [[1] * 100] * 5000}), tmp_path / "big.arrow"
    pyarrow.feather.write_feather(table, path, compression="uncompressed", chunksize=500)
    before = pa.total_allocated_bytes()
    dataset = ArrowDataset(path)
    rows = dataset.__getitems__([4999, 0, 2500])
    assert len(rows) == 3
    assert pa.total_allocated_bytes() - before < table.nbytes / 100
    assert len(pickle.dumps(dataset)) < 1000


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "cut.parquet").write_bytes(b"PAR1 and no more")
    with pytest.raises(ValueError, match=r"cut\.parquet can't be read"):
        ArrowDataset(tmp_path / "cut.parquet")


ROWS = [{"input_ids": [n] * (1 + n % 3), "label": n} for n in range(6)]


@pytest.mark.parametrize(
    "use",
    [
        lambda rows: (rows.sort(key=lambda row: -len(row["input_ids"])), list(rows)),
        lambda rows: (rows.pop(), len(rows), rows[::-1]),
        lambda rows: (isinstance(rows, list), rows == ROWS, rows + rows, [0] + rows, repr(rows)),  # noqa: RUF005
        lambda rows: (json.dumps(rows), pd.DataFrame(rows).to_dict(), [*zip(*rows, strict=True)]),
        lambda rows: (
            rows[0].update(label=9),
            Collate({"input_ids": Pad()})(rows)["label"].tolist(),
        ),
        lambda rows: pickle.dumps(list(map(sorted, pickle.loads(pickle.dumps(rows))))),
    ],
)
def test_a_fetched_batch_behaves_as_a_list_of_its_rows(use):
    fetched = ArrowDataset(pa.Table.from_pylist(ROWS)).__getitems__(range(6))
    assert use(fetched) == use(copy.deepcopy(ROWS))


def test_pickled_rows_leave_their_table_behind():
    rows = ArrowDataset(pa.table({"x": np.arange(10**5)})).__getitems__([3, 4])
    assert len(pickle.dumps(rows)) < 200


def test_a_real_transformers_collator_takes_the_rows():
    transformers = pytest.importorskip("transformers")
    loader = DataLoader(
        ArrowDataset(pa.Table.from_pylist(ROWS)),
        2,
        collate_fn=transformers.DataCollatorWithFlattening(),
    )
    assert next(iter(loader))["input_ids"].tolist() == [[0, 1, 1]]


@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.parametrize(
    "encode",
    [
        lambda words: pa.array(words),
        lambda words: pa.array(words, pa.string_view()),
        lambda words: pc.run_end_encode(pa.array(words)),
        lambda words: (
            pa.array(words).dictionary_encode().cast(pa.dictionary(pa.int8(), pa.string()))
        ),
    ],
)
def test_text_columns_read_in_any_encoding(encode, chunks):
    parts = [[f"é{chunk}-{n}" for n in range(120)] for chunk in range(chunks)]
    words, order = [word for part in parts for word in part], [*range(120 * chunks)][::-1]
    dataset = ArrowDataset(pa.table({"word": pa.chunked_array(list(map(encode, parts)))}))
    assert Collate()(dataset.__getitems__(order)) == {"word": words[::-1]}
    assert dataset.lengths("word").tolist() == list(map(len, words))


def test_what_is_no_table_or_has_no_length_says_what_to_pass():
    with pytest.raises(TypeError, match="'label' holds int64"):
        ArrowDataset(pa.Table.from_pylist(ROWS)).lengths("label")
    rows = pytest.importorskip("datasets").Dataset.from_list(ROWS).select([4, 1])
    with pytest.raises(TypeError, match=re.escape('with_format("arrow")[:]')):
        ArrowDataset(rows)
    assert list(ArrowDataset(rows.with_format("arrow")[:])) == [ROWS[4], ROWS[1]]

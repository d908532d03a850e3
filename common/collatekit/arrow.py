"""`ArrowDataset`: Arrow and Parquet tables as datasets. Only this module imports pyarrow."""

import operator
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from torch.utils.data import Dataset

from ._core.columns import Columns, Flat
from ._core.records import is_from


class ArrowDataset(Dataset[dict[str, Any]]):
    """A dataset whose samples are the rows of a table, each as a dict of Python values.

    `Collate` gets whole columns instead, and makes the same batch with no Python per sample. That
    holds for columns of numbers or of flat lists of numbers, with no nulls, under `Pad`, `Pack`,
    `Stack` or no rule. As for any Python numbers, batches are int64 and float32 unless a rule has
    a `dtype`. A subclass that overrides `__getitem__` is obeyed, and loses the fast way.

    Args:
        table_or_path: An Arrow table, or the path of an Arrow or Parquet file. An uncompressed
            Arrow file is memory-mapped, and may be larger than memory. Other files are decoded
            into memory once, and forked workers share that. Each chunk that a batch touches costs
            a call, so write few, large ones. For a `datasets.Dataset`, pass
            `dataset.with_format("arrow")[:]`.

    >>> from collatekit import Collate, Pack
    >>> dataset = ArrowDataset(pa.table({"ids": [[5, 6], [7], [8, 9]], "y": [0, 1, 0]}))
    >>> dataset[1]
    {'ids': [7], 'y': 1}
    >>> Collate({"ids": Pack()})(dataset.__getitems__([2, 1]))["ids"].values
    tensor([8, 9, 7])
    """

    def __init__(self, table_or_path: pa.Table | str | os.PathLike[str]) -> None:
        is_path = isinstance(table_or_path, str | os.PathLike)
        if is_from(type(table_or_path), "datasets", "Dataset"):
            raise TypeError(
                "ArrowDataset got a datasets.Dataset. Pass its rows as a table: "
                'dataset.with_format("arrow")[:]. That leaves out any transform that it has.'
            )
        self._source = Path(table_or_path).resolve() if is_path else pa.table(table_or_path)
        self._open()

    def _open(self) -> None:
        self.table = _read(self._source) if isinstance(self._source, Path) else self._source
        names = self.table.column_names
        if len(set(names)) < len(names):
            raise ValueError(f"The table has two columns of one name, in {names}. Rename one.")
        # Table.take would join all chunks in memory first, so rows are taken chunk by chunk.
        self._chunks = [_Chunk(batch) for batch in self.table.to_batches() if len(batch)]
        self._starts = np.cumsum([0, *(len(chunk.batch) for chunk in self._chunks)])

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker maps the file itself.
        return {k: v for k, v in vars(self).items() if k not in ("table", "_chunks", "_starts")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._rows([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        # A subclass with a __getitem__ of its own changes the samples, so it has no columns.
        if len(indices) == 0 or type(self).__getitem__ is not ArrowDataset.__getitem__:
            return [self[index] for index in indices]
        return self._rows(indices)

    def lengths(self, column: str) -> np.ndarray:
        """Return the length of each list or text in the named `column`, as an array [N].

        These are the `sizes` for a `BucketBatchSampler`. A null has length 0.
        """
        if column not in self.table.column_names:
            raise KeyError(f"There is no column {column!r}, only {self.table.column_names}.")
        try:
            parts = [_lengths(chunk.batch[column]) for chunk in self._chunks]
        except TypeError:
            kind = self.table.schema.field(column).type
            raise TypeError(
                f"Column {column!r} holds {kind}, which has no length. Name one of lists or text."
            ) from None
        return np.concatenate([np.zeros(0, np.int64), *parts])

    def _rows(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        rows, total = np.fromiter(indices, np.int64, len(indices)), len(self)
        if rows.view(np.uint64).max() >= total:  # as unsigned, a negative index is large too
            if rows.min() < -total or rows.max() >= total:
                raise IndexError(f"Rows {rows.min()} to {rows.max()} aren't all among {total}.")
            rows = rows % total
        if len(self._chunks) == 1:
            return _Rows(self._chunks[0], rows)
        order = rows.argsort()
        ranked = rows[order]
        bounds = np.searchsorted(ranked, self._starts)
        shares = [
            (self._chunks[i], ranked[bounds[i] : bounds[i + 1]] - self._starts[i])
            for i in np.flatnonzero(np.diff(bounds))
        ]
        try:
            joined = pa.concat_batches([chunk.batch.take(own) for chunk, own in shares])
        except pa.ArrowException:  # not every type can be taken or joined
            samples = [sample for chunk, own in shares for sample in _Rows(chunk, own)]
            return [samples[i] for i in order.argsort()]
        return _Rows(_Chunk(joined), order.argsort())


def _lengths(column: pa.Array) -> np.ndarray:
    try:
        return pc.list_value_length(column).fill_null(0).to_numpy()
    except pa.ArrowNotImplementedError:
        return np.array([0 if x is None else len(x) for x in column.to_pylist()], np.int64)


def _read(path: Path) -> pa.Table:
    with path.open("rb") as file:
        magic = file.read(6)
    try:
        if magic.startswith(b"PAR1"):
            with pq.ParquetFile(path) as parquet:
                return parquet.read().combine_chunks()
        opener = pa.ipc.open_file if magic == b"ARROW1" else pa.ipc.open_stream
        table = opener(pa.memory_map(str(path))).read_all()
        table.validate()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(
            f"{path} can't be read as Parquet or Arrow: {error}. Was it cut short? Copy it again."
        ) from None
    return table


class _View(NamedTuple):
    """A column's own buffers, as NumPy sees them."""

    numbers: np.ndarray
    offsets: np.ndarray | None


class _Chunk:
    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch = batch

    @cached_property
    def views(self) -> dict[str, _View | None]:
        return dict(zip(self.batch.schema.names, map(_view, self.batch.columns), strict=True))


def _view(column: pa.Array) -> _View | None:
    """None unless the column holds numbers or flat lists of them, with none missing."""
    offsets, kind = None, column.type
    if column.null_count:
        return None
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        offsets, column = column.offsets.to_numpy(), column.values
    elif pa.types.is_fixed_size_list(kind):
        offsets, column = np.arange(len(column) + 1) * kind.list_size, column.flatten()
    kind = column.type
    numeric = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if column.null_count or not numeric:
        return None
    return _View(column.to_numpy(zero_copy_only=False), offsets)


class _Rows(Columns):
    def __init__(self, chunk: _Chunk, rows: np.ndarray) -> None:
        super().__init__(list(chunk.views), len(rows))
        self.chunk, self.rows = chunk, rows

    def values(self, name: str) -> list[Any]:
        column = self.chunk.batch.column(name)
        try:
            return column.take(self.rows).to_pylist()
        except pa.ArrowNotImplementedError:  # as for views and run ends
            return [column[row].as_py() for row in self.rows.tolist()]

    def flat(self, name: str) -> Flat | None:
        view = self.chunk.views[name]
        if view is None or view.offsets is None:
            return view and Flat(view.numbers.take(self.rows), None)
        # In NumPy, which gathers lists about twice as fast as Arrow's own take.
        starts = view.offsets.take(self.rows).astype(np.int64)
        lengths = view.offsets[1:].take(self.rows) - starts
        ends = lengths.cumsum()
        places = (starts - ends + lengths).repeat(lengths)
        places += np.arange(len(places))
        return Flat(view.numbers.take(places), lengths)

"""`ArrowDataset`: Arrow and Parquet tables as datasets. Only this module imports pyarrow."""

import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import Dataset

from .columns import Columns, Flat


class ArrowDataset(Dataset[dict[str, Any]]):
    """A sample is a row, as a dict of Python values. `Collate` gets whole columns instead.

    An uncompressed Arrow file is memory-mapped, and may be larger than memory. Parquet is decoded
    into memory once; workers share that without copying it.

    >>> from collatekit import Collate, Pack
    >>> dataset = ArrowDataset(pa.table({"ids": [[5, 6], [7], [8, 9]], "y": [0, 1, 0]}))
    >>> dataset[1]
    {'ids': [7], 'y': 1}
    >>> Collate({"ids": Pack()})(dataset.__getitems__([2, 1]))["ids"].values
    tensor([8, 9, 7])
    """

    def __init__(self, table_or_path: pa.Table | str | os.PathLike[str]) -> None:
        is_path = isinstance(table_or_path, str | os.PathLike)
        self._source = Path(table_or_path).resolve() if is_path else table_or_path
        self.table = _read(self._source) if is_path else pa.table(table_or_path)
        names = self.table.column_names
        if len(set(names)) < len(names):
            raise ValueError(f"The table has two columns of one name, in {names}. Rename one.")
        # Table.take would join all chunks in memory first, so rows are taken chunk by chunk.
        self._chunks = [chunk for chunk in self.table.to_batches() if len(chunk)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])

    def __reduce__(self) -> tuple[Any, ...]:
        state = {k: v for k, v in vars(self).items() if k not in ("table", "_chunks", "_starts")}
        return _reopen, (type(self), self._source), state  # a spawned worker maps the file itself

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._take([operator.index(index)]).to_pylist()[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[dict[str, Any]]:
        if type(self).__getitem__ is not ArrowDataset.__getitem__:  # a subclass changes its samples
            return [self[index] for index in indices]
        return _Rows(self._take(indices))

    def lengths(self, column: str) -> np.ndarray:
        """[N], the length of each list in a column: the `sizes` for `BucketBatchSampler`."""
        parts = [chunk[column].value_lengths().fill_null(0).to_numpy() for chunk in self._chunks]
        return np.concatenate([np.zeros(0, np.int64), *parts])

    def _take(self, indices: Sequence[int]) -> pa.RecordBatch:
        rows, total = np.asarray(indices, dtype=np.int64), len(self)
        if len(rows) == 0:
            return pa.RecordBatch.from_pylist([], self.table.schema)
        if rows.min() < -total or rows.max() >= total:
            raise IndexError(f"Rows {rows.min()} to {rows.max()} were asked of a table of {total}.")
        rows = rows % total
        if len(self._chunks) == 1:
            return self._chunks[0].take(rows)
        order = rows.argsort()
        bounds = np.searchsorted(rows[order], self._starts)
        parts = [
            self._chunks[chunk].take(
                rows[order[bounds[chunk] : bounds[chunk + 1]]] - self._starts[chunk]
            )
            for chunk in np.flatnonzero(np.diff(bounds))
        ]
        return pa.concat_batches(parts).take(order.argsort())


def _reopen(cls: type[ArrowDataset], source: Any) -> ArrowDataset:
    dataset = cls.__new__(cls)
    ArrowDataset.__init__(dataset, source)
    return dataset


def _read(path: Path) -> pa.Table:
    with path.open("rb") as file:
        magic = file.read(6)
    try:
        if magic.startswith(b"PAR1"):
            with pq.ParquetFile(path) as parquet:
                return parquet.read().combine_chunks()
        mapped = pa.memory_map(str(path))
        opener = pa.ipc.open_file if magic == b"ARROW1" else pa.ipc.open_stream
        table = opener(mapped).read_all()
        table.validate()
    except (pa.ArrowException, OSError) as error:
        raise ValueError(
            f"{path} can't be read as Parquet or Arrow: {error}. Was it cut short? Copy it again."
        ) from None
    return table


class _Rows(Columns):
    def __init__(self, batch: pa.RecordBatch) -> None:
        self.batch, self.names = batch, batch.schema.names

    def __len__(self) -> int:
        return self.batch.num_rows

    def values(self, name: str) -> list[Any]:
        return self.batch.column(name).to_pylist()

    def flat(self, name: str) -> Flat | None:
        column, lengths = self.batch.column(name), None
        if column.null_count:
            return None
        if isinstance(column, pa.ListArray | pa.LargeListArray) and not pa.types.is_map(
            column.type
        ):
            offsets = column.offsets.to_numpy()
            lengths = np.subtract(offsets[1:], offsets[:-1], dtype=np.int64)
            column = column.values[int(offsets[0]) : int(offsets[-1])]
        elif isinstance(column, pa.FixedSizeListArray):
            lengths, column = np.full(len(column), column.type.list_size), column.flatten()
        numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        if column.null_count or not (numeric or pa.types.is_boolean(column.type)):
            return None
        return Flat(column.to_numpy(zero_copy_only=False), lengths)

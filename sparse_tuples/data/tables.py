"""Records from Parquet and Arrow files, through `ArrowDataset`."""

from collections.abc import Iterator
from pathlib import Path

from collatekit.arrow import ArrowDataset
from examplekit.errors import UserError

from .records import FIELDS, Record, from_fields

SUFFIXES = (".parquet", ".pq", ".arrow", ".arrows", ".feather", ".ipc")
ROWS_AT_A_TIME = 4096


def is_table(path: Path) -> bool:
    return path.suffix.casefold() in SUFFIXES


def read_table(path: Path) -> Iterator[tuple[str, Record]]:
    try:
        dataset = ArrowDataset(path)
    except ValueError as error:
        raise UserError(str(error)) from None
    columns = dataset.table.column_names
    keys = [column.strip().casefold() for column in columns]
    for key in FIELDS:
        if keys.count(key) > 1 or (key not in keys and key == "ids"):
            raise UserError(f"{path} needs one column called {key}, and has {columns}. Rename one.")
    if "weights" in keys:  # or else the other columns are needed, to see if one holds the weights
        used = [column for column, key in zip(columns, keys, strict=True) if key in FIELDS]
        dataset = ArrowDataset(dataset.table.select(used))

    for start in range(0, len(dataset), ROWS_AT_A_TIME):
        rows = dataset.__getitems__(range(start, min(start + ROWS_AT_A_TIME, len(dataset))))
        for number, row in enumerate(rows, start + 1):
            place = f"{path}, row {number}"
            fields = {column.strip().casefold(): value for column, value in row.items()}
            yield place, from_fields(place, fields)

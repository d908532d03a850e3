"""Records from Parquet and Arrow files, through `ArrowDataset`."""

from collections.abc import Iterator
from pathlib import Path

from collatekit.arrow import ArrowDataset
from examplekit.errors import UserError

from .records import Record, make_record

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
    names = {
        key: [c for c in columns if c.strip().casefold() == key]
        for key in ("ids", "weights", "target")
    }
    for key, matches in names.items():
        if len(matches) > 1 or (not matches and key != "target"):
            raise UserError(f"{path} needs one column called {key}, and has {columns}. Rename one.")
    dataset = ArrowDataset(dataset.table.select([c for matches in names.values() for c in matches]))

    for start in range(0, len(dataset), ROWS_AT_A_TIME):
        rows = dataset.__getitems__(range(start, min(start + ROWS_AT_A_TIME, len(dataset))))
        for number, row in enumerate(rows, start + 1):
            ids, weights, target = [*row.values(), None][:3]
            place = f"{path}, row {number}"
            yield place, make_record(place, ids, weights, [] if target is None else target)

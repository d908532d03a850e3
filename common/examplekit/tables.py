"""Read named text columns from a delimited file or JSON Lines, as people and programs save them."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from .errors import UserError, note, report_skipped, shorten
from .older_runs import is_older_run, refuse
from .quoting import Row, split_rows
from .text import is_json, json_values, numbered_lines, read_text

DELIMITERS = "\t,;|"
HEADER_WITHIN_LINES = 50

Choices = Sequence[Sequence[str]]


class MissingColumns(UserError):
    """The file has none of the sets of columns that were asked for."""


class Layout(NamedTuple):
    names: Sequence[str]
    wanted: list[int]  # their places in a row
    delimiter: str
    width: int
    line: int = 1  # that the table starts on
    offset: int = 0  # in the text
    has_header: bool = False


def read_columns(
    path: Path, choices: Choices, hint: str, encoding: str | None = None
) -> pd.DataFrame:
    """The first set of columns in `choices` that the file has, as text, indexed by line number.

    Numbers count from 1 in a file with no header. A row with an empty cell is skipped and reported,
    and one whose cells are unclear is refused. `hint` says how to name other columns.
    """
    text, problems = read_text(path, encoding), list[str]()
    if not text.strip():
        raise UserError(f"{path} is empty. It needs a header line, and rows below it.")
    read = _from_json if is_json(text, path) else _from_delimited
    names, rows = read(path, text, choices, hint, problems)
    lines, table = [], []
    for line, values in rows:
        if not all(values):
            problems.append(f"{path}:{line}: no text in column {names[values.index('')]}.")
        else:
            lines.append(line)
            table.append(values)
    report_skipped(problems, "row")
    if not table:
        raise UserError(f"{path} has no usable row. Add some.")
    return pd.DataFrame(table, index=lines, columns=list(names), dtype=object)


def _key(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]+", "", name).casefold()


def _missing(path: Path, choices: Choices, found: str, hint: str) -> MissingColumns:
    wanted = ", or ".join(" and ".join(names) for names in choices[:2])
    return MissingColumns(f"{path}: found no header with the columns {wanted}. {found} {hint}")


def _from_json(
    path: Path, text: str, choices: Choices, hint: str, problems: list[str]
) -> tuple[Sequence[str], Iterator[Row]]:
    def cells(value: Any) -> dict[str, Any]:
        """Those of an object inside count too, as in {"translation": {"en": ..., "hi": ...}}."""
        own = value if isinstance(value, dict) else {}
        parts = [*(part for part in own.values() if isinstance(part, dict)), own]
        return {_key(key): cell for part in parts for key, cell in part.items()}

    def as_text(line: int, name: str, cell: Any) -> str:
        if isinstance(cell, str):
            return cell.strip()
        if cell not in (None, [], {}):
            refuse(f"{path}:{line}: {name} is {shorten(cell)}. Write it as one text, in quotes.")
        return ""

    # Numbers stay as they are written. NaN is how Python writes an empty cell.
    values = json_values(text, path, parse_int=str, parse_float=str, parse_constant=lambda _: None)
    records = [(line, cells(value)) for line, value in values]
    keys = {key for _, record in records for key, cell in record.items() if isinstance(cell, str)}
    for names in choices:
        if all(_key(name) in keys for name in names):
            return names, (
                (line, [as_text(line, name, record.get(_key(name))) for name in names])
                for line, record in records
            )
    raise _missing(path, choices, f"Its keys with text are {shorten(sorted(keys), 200)}.", hint)


def _from_delimited(
    path: Path, text: str, choices: Choices, hint: str, problems: list[str]
) -> tuple[Sequence[str], Iterator[Row]]:
    layout = _find_header(path, text, choices) or _by_number(path, text, choices, hint)
    delimiter, width = layout.delimiter, layout.width
    rows = list(split_rows(path, text[layout.offset :], layout.line, delimiter, width))
    header = rows.pop(0)[1] if layout.has_header else []
    named = max((n for n, name in enumerate(header, 1) if name.strip()), default=width)
    # R writes each row's name first, and no header for it.
    if header and all(len(cells) == width + 1 for _, cells in rows) and any(c[-1] for _, c in rows):
        is_from_r = text.startswith('"', layout.offset) or all(c[0].isdigit() for _, c in rows)
        rows = [(line, cells[is_from_r:]) for line, cells in rows]

    # A delimiter in the text also shifts a row whose last cell is empty, and then leaves an empty
    # cell over. That is harmless if every row has one, or if the last column is one that is read.
    longest = max(width, min((len(cells) for _, cells in rows), default=0))
    may_hide_a_shift = bool(header) and named - 1 not in layout.wanted and not is_older_run()

    def usable() -> Iterator[Row]:
        for line, cells in rows:
            values = [cells[n].strip() if n < len(cells) else "" for n in layout.wanted]
            has_more = "".join(cells[named:]).strip() and (header or delimiter != "\t")
            if has_more or (may_hide_a_shift and len(cells) > longest):
                refuse(
                    f"{path}:{line}: {len(cells)} cells in a table of {named}. "
                    f"Put quotes around text that holds {delimiter!r}."
                )
            elif len(cells) <= max(layout.wanted) and delimiter in "".join(cells):
                refuse(
                    f"{path}:{line}: quotes join this row into {len(cells)} cell(s), in a table of "
                    f"{named}. Put them around one cell at a time."
                )
            elif header and list(map(_key, values)) == list(map(_key, layout.names)):
                problems.append(f"{path}:{line}: the header again.")
            else:
                yield line, values

    return layout.names, usable()


def _cells(line: str, delimiter: str) -> list[str]:
    first = line[:100_000].partition("\n")[0]
    return next(csv.reader([first], delimiter=delimiter, skipinitialspace=True))


def _find_header(path: Path, text: str, choices: Choices) -> Layout | None:
    offset, above = 0, list[tuple[int, str]]()
    for number, line in islice(numbered_lines(text), HEADER_WITHIN_LINES):
        for delimiter in DELIMITERS:
            header = [_key(cell) for cell in _cells(line, delimiter)]
            for names in choices:
                is_data = text[:offset].strip() and all(name.isdecimal() for name in names)
                if is_data or not all(_key(name) in header for name in names):
                    continue
                for name in names:
                    if header.count(_key(name)) > 1:
                        raise UserError(
                            f"{path}:{number}: two columns are called {name}. Rename one."
                        )
                wanted = [header.index(_key(name)) for name in names]
                for row_number, row in above:
                    if _could_be_a_row(_cells(row, delimiter), len(header), wanted):
                        refuse(
                            f"{path}:{row_number}: this row stands above the header, in line "
                            f"{number}. Move it down, or start it with # if it is a title."
                        )
                return Layout(names, wanted, delimiter, len(header), number, offset, True)
        offset += len(line)
        is_title = line.startswith("#") or (not above and line.endswith("\n\n"))
        if line.strip() and not is_title:
            above.append((number, line))
    return None


def _could_be_a_row(cells: list[str], width: int, wanted: list[int]) -> bool:
    return len(cells) == width and all(cells[column].strip() for column in wanted)


def _by_number(path: Path, text: str, choices: Choices, hint: str) -> Layout:
    filled = (line.rstrip("\n") for _, line in numbered_lines(text) if line.strip())
    lines, names = list(islice(filled, HEADER_WITHIN_LINES)), choices[0]
    if not all(name.isdecimal() and int(name) for name in names):
        hint += " With no header, give their numbers, from 1."
        raise _missing(path, choices, f"The file starts with {shorten(lines[0], 200)}.", hint)
    for delimiter in DELIMITERS:
        widths = sorted(len(_cells(line, delimiter)) for line in lines)
        if (usual := widths[len(widths) // 2]) >= max(map(int, names)):
            note(f"{path}: the columns go by number, so the first line is data too")
            return Layout(names, [int(name) - 1 for name in names], delimiter, usual)
    raise UserError(f"{path}: its rows have no column {max(names, key=int)}. Count from 1.")

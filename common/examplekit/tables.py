"""Read named text columns from a delimited file, as people and spreadsheets save it.

The csv module does the splitting, because pandas' parser can't say which line a row came from.
"""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from .errors import UserError, report_skipped, shorten
from .text import read_text

DELIMITERS = "\t,;|"
HEADER_WITHIN_LINES = 50

Rows = list[tuple[int, list[str]]]  # the line that a row starts on, and its cells
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


def read_columns(
    path: Path, choices: Sequence[Sequence[str]], hint: str, encoding: str | None = None
) -> pd.DataFrame:
    """The first set of columns in `choices` that the file has, as text, indexed by line number.

    Rows that lack one of the cells are skipped and reported. `hint` says how to name other columns.
    """
    lines = read_text(path, encoding).split("\n")
    start, delimiter, header, names = _find_header(path, lines, choices, hint)
    wanted = [header.index(_key(name)) for name in names]
    for name in names:
        if header.count(_key(name)) > 1:
            raise UserError(f"{path}:{start + 1}: two columns are called {name}. Rename one.")

    named = max(column for column, name in enumerate(header) if name) + 1
    table, problems = {}, []
    for line, cells in _split(path, lines, start, delimiter, len(header))[1:]:
        cells = [cell.strip() for cell in cells] + [""] * (len(header) - len(cells))
        values = [cells[column] for column in wanted]
        if not any(cells):
            continue
        if any(cells[named:]):
            problems.append(
                f"{path}:{line}: {len(cells)} cells under a header of {named}. "
                f"Put quotes around text that holds {delimiter!r}."
            )
        elif not all(values):
            problems.append(f"{path}:{line}: no text in column {names[values.index('')]}.")
        elif [_key(value) for value in values] == [_key(name) for name in names]:
            problems.append(f"{path}:{line}: the header again.")
        else:
            table[line] = values
    report_skipped(problems, "row")
    if not table:
        raise UserError(f"{path} has no usable row below its header. Add some.")
    return pd.DataFrame(list(table.values()), index=list(table), columns=list(names), dtype=object)


def _key(name: str) -> str:
    return re.sub(r"[\s_\ufeff-]+", "", name).casefold()


def _find_header(
    path: Path, lines: list[str], choices: Sequence[Sequence[str]], hint: str
) -> tuple[int, str, list[str], Sequence[str]]:
    """The header's index among `lines`, its delimiter, its cells as keys, and the names it has."""
    for index, line in enumerate(lines[:HEADER_WITHIN_LINES]):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True))
            header = [_key(cell) for cell in cells]
            for names in choices:
                if all(_key(name) in header for name in names):
                    return index, delimiter, header, names
    first = next((line for line in lines if line.strip()), None)
    if first is None:
        raise UserError(f"{path} is empty. It needs a header line, and rows below it.")
    wanted = ", or ".join(" and ".join(names) for names in choices)
    raise UserError(
        f"{path}: found no header with the columns {wanted}. The file starts with "
        f"{shorten(first, 200)}. {hint}"
    )


def _split(path: Path, lines: list[str], start: int, delimiter: str, width: int) -> Rows:
    """The header and the rows below it. Quotes are read as quoting only where they are that."""
    literal = [(n, text.split(delimiter)) for n, text in enumerate(lines[start:], start + 1)]
    literal = [row for row in literal if "".join(row[1]).strip()]
    header_is_quoted = '"' in lines[start]

    quoted: Rows = []
    text = re.sub(r'(?<=") +$', "", "\n".join(lines[start:]), flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                quoted.append((line, cells))
            line = start + reader.line_num + 1
    except csv.Error as error:
        if not header_is_quoted and (delimiter == "\t" or not _misfits(literal, width)):
            return literal
        raise UserError(
            f"{path}:{line}: can't split this row ({error}). Close its quote, double the quotes "
            "inside quoted text, and keep cells under 131,072 characters."
        ) from None
    if delimiter != "\t" or header_is_quoted or _misfits(quoted, width) < _misfits(literal, width):
        return quoted

    # In TSV a quote is usually text. It is quoting only if a writer evidently put it there.
    with_quotes = [cell.strip() for _, cells in literal for cell in cells if '"' in cell]
    by_writer = all(map(_QUOTED.fullmatch, with_quotes)) and any('""' in c for c in with_quotes)
    return quoted if by_writer else literal


def _misfits(rows: Rows, width: int) -> int:
    return sum(len(cells) != width for _, cells in rows)

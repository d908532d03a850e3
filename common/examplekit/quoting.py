"""Decide what the quotes in a delimited file mean, and then split it into rows, once.

The csv module does the splitting, because pandas' parser can't say which line a row came from.
"""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import UserError, note, shorten
from .older_runs import refuse
from .text import numbered_lines

Row = tuple[int, list[str]]  # the line that it starts on, and its cells


def split_rows(path: Path, text: str, first_line: int, delimiter: str, width: int) -> Iterator[Row]:
    """The rows that hold anything. `text` starts with the header, or the first row, of `width`."""
    text = re.sub(r'(?<=") +$', "", text, flags=re.MULTILINE)
    quoted = _is_quoted(path, text, first_line, delimiter, width)
    starts: list[int] = []  # the lines that the reader has taken for its current row

    def lines() -> Iterator[str]:
        for number, line in numbered_lines(text, first_line):
            if starts or not line.isspace():  # inside a quoted cell, blank lines are text
                starts.append(number)
                yield line

    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    try:
        for cells in csv.reader(
            lines(), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
        ):
            if "".join(cells).strip():
                yield starts[0], cells
            starts.clear()
    except csv.Error as error:
        raise UserError(
            f"{path}:{starts[0]}: can't split this row ({error}). Close its quote, double the "
            "quotes inside quoted text, and keep cells under 131,072 characters."
        ) from None


def _is_quoted(path: Path, text: str, first_line: int, delimiter: str, width: int) -> bool:
    if '"' not in text:
        return False
    edge = f"[^{re.escape(delimiter)}\\n]"
    whole_cell = re.compile(rf'(?<!{edge}) *"[^"]*(?:""[^"]*)*"(?!{edge})')
    cells, rest = list(whole_cell.finditer(text)), whole_cell.sub("", text)
    strays = [cell for cell in cells if _swallows_rows(cell, delimiter, width)]
    stray = strays[0] if strays else None
    starts_quoted = bool(cells) and "\n" not in text[: cells[0].start()] and cells[0] is not stray

    def place(cell: re.Match[str]) -> str:
        line = first_line + text.count("\n", 0, cell.start())
        return f"{path}:{line}: the quotes in {shorten(cell[0])}"

    if delimiter != "\t" or starts_quoted:
        unclosed = re.search(rf'(?<!{edge}) *"', rest) and not starts_quoted
        rows = (line for _, line in numbered_lines(text) if line.strip())
        if unclosed and all(line.count(delimiter) == width - 1 for line in rows):
            return False
        joining = [cell for cell in strays if "\n" in cell[0]]
        if joining and not starts_quoted:  # a program that quotes the header quotes on purpose
            refuse(
                f"{place(joining[0])} join lines that look like rows of their own. If the quotes "
                'are text, write them as in "size 5""". If this is one cell, put quotes around '
                "the file's first cell too, to show that its quotes are meant."
            )
        return True

    # In TSV a quote is usually text. It is quoting only if a writer evidently put it there.
    if '"' in rest:
        return False
    needed = any(re.search(r'[\t\n]|""', cell[0].strip()[1:-1]) for cell in cells)
    by_excel = "," not in rest and all("," in cell[0] for cell in cells)  # it quotes every comma
    if (needed or by_excel) and not stray:
        return True
    note(f"{place(stray or cells[0])} are kept as text. If a program added them, save as CSV.")
    return False


def _swallows_rows(cell: re.Match[str], delimiter: str, width: int) -> bool:
    """Whether a quoted cell lies across what would be good rows without its quotes."""
    if delimiter not in cell[0] or '""' in cell[0]:
        return False
    text = cell.string
    start, end = text.rfind("\n", 0, cell.start()) + 1, text.find("\n", cell.end())
    lines = text[start : None if end < 0 else end].split("\n")
    rows = [line.split(delimiter) for line in lines]
    return sum(1 < len(row) <= width and all(row[:2]) for row in rows) >= min(2, len(rows))

"""Images whose labels stand in a table of file names."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from examplekit.errors import report_skipped
from examplekit.older_runs import is_older_run, refuse
from examplekit.tables import read_columns
from examplekit.text import format_suffix, read_text

from .image_files import OTHER_FORMATS

FILE_COLUMNS = [
    *("file_name", "file", "path", "file_path", "image_path", "image_name", "image_id", "image"),
    *("img", "id", "name"),
]
LABEL_COLUMNS = ["label", "class", "class_name", "category", "target", "class_id", "labels"]


class TableOptions(NamedTuple):
    file_column: str | None
    label_column: str | None
    encoding: str | None


def is_table(path: Path) -> bool:
    return path.is_file() and format_suffix(path) in (".csv", ".tsv", ".jsonl")


def mentions(table: Path, files: list[Path], options: TableOptions) -> bool:
    """Whether the table names some of these files, in whichever column."""
    text = unicodedata.normalize("NFKC", read_text(table, options.encoding))
    cells = {cell.strip() for cell in re.split(r'[\t\n,;|"/\\]', text)}
    names = {_parts(file)[-1] for file in files}
    stems = {Path(name).stem for name in names}
    named = stems & cells
    # A few numbers are no sign: they may be classes, and not 1.png and 2.png.
    return bool(names & cells) or not all(map(str.isdecimal, named)) or len(named) > len(stems) / 2


def read_labels(
    table: Path, folder: Path, files: list[Path], options: TableOptions
) -> dict[Path, str]:
    """The label of each of the `files` in `folder` that the table names, in their order."""
    names = [options.file_column] if options.file_column else FILE_COLUMNS
    labels = [options.label_column] if options.label_column else LABEL_COLUMNS
    choices = [(name, label) for label in labels for name in names]
    hint = "Name the columns with --file-column and --label-column."
    rows = read_columns(table, choices, hint, options.encoding)

    # A row may give any end of a file's path, with or without the extension.
    by_end: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for file in files:
        for parts in {_parts(file.absolute()), _parts(file.absolute().with_suffix(""))}:
            for start in range(len(parts)):
                by_end[parts[start:]].append(file)
    whole = {_parts(file.relative_to(folder)): [file] for file in files}

    found, problems = dict[Path, str](), []
    unmatched: dict[str, str] = {}  # for each label, the first row that names no image
    for line, name, label in rows.itertuples():
        parts = _parts(name)
        longer = (whole[parts[n:]] for n in range(len(parts)) if parts[n:] in whole)
        matches = whole.get(parts) or by_end.get(parts) or next(longer, [])  # or from elsewhere
        if len(matches) > 1 and not is_older_run():  # 1.png,cat beside cat/1.png and dog/1.png
            matches = [file for file in matches if file.parent.name == label] or matches
        if not matches:
            problems.append(f"{table}:{line}: there is no image {name} in {folder}.")
            unmatched.setdefault(label, f"{table}:{line}")
        elif len(matches) > 1:
            refuse(
                f"{table}:{line}: {name} could be {matches[0]} or {matches[1]}. Give more of its "
                "path, or its extension."
            )
        elif matches[0] not in found:
            found[matches[0]] = label
        elif found[matches[0]] == label:
            problems.append(f"{table}:{line}: {name} is listed already.")
        else:
            refuse(
                f"{table}:{line}: {name} is {label} here, but {found[matches[0]]} in an earlier "
                "row. An image takes one label, so remove a row."
            )
    report_skipped(problems, "row")
    for label in sorted(unmatched.keys() - found.values()):
        refuse(
            f"{unmatched[label]}: no row of class {label} names a usable image in {folder}. Add "
            f"those images, or remove the rows. {OTHER_FORMATS}"
        )
    return {file: found[file] for file in files if file in found}


def _parts(path: Path | str) -> tuple[str, ...]:
    """The same from Windows, and from a Mac, which stores an accent apart from its letter."""
    return Path(unicodedata.normalize("NFKC", str(path)).replace("\\", "/")).parts

"""Images whose labels stand in a table of file names."""

import unicodedata
from collections import defaultdict
from pathlib import Path

from examplekit.errors import report_skipped
from examplekit.tables import read_columns
from examplekit.text import format_suffix

FILE_COLUMNS = [
    *("file_name", "file", "path", "file_path", "image_path", "image_name", "image_id", "image"),
    *("img", "id", "name"),
]
LABEL_COLUMNS = ["label", "class", "class_name", "category", "target", "class_id", "labels"]


def is_table(path: Path) -> bool:
    return path.is_file() and format_suffix(path) in (".csv", ".tsv", ".jsonl")


def read_labels(
    table: Path,
    folder: Path,
    files: list[Path],
    columns: tuple[str | None, str | None],
    encoding: str | None,
) -> dict[Path, str]:
    """The label of each of the `files` in `folder` that the table names, in their order."""
    names, labels = (
        [own] if own else usual
        for own, usual in zip(columns, (FILE_COLUMNS, LABEL_COLUMNS), strict=True)
    )
    hint = "Name the columns with --file-column and --label-column."
    rows = read_columns(table, [(n, label) for label in labels for n in names], hint, encoding)

    # A row may give any end of a file's path, with or without the extension.
    by_end: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for file in files:
        for parts in {_parts(file.absolute()), _parts(file.absolute().with_suffix(""))}:
            for start in range(len(parts)):
                by_end[parts[start:]].append(file)
    whole = {_parts(file.relative_to(folder)): [file] for file in files}

    found, problems = dict[Path, str](), []
    for line, name, label in rows.itertuples():
        parts = _parts(name)
        longer = (whole[parts[n:]] for n in range(len(parts)) if parts[n:] in whole)
        matches = whole.get(parts) or by_end.get(parts) or next(longer, [])  # or from elsewhere
        if len(matches) != 1:
            problems.append(f"{table}:{line}: {name} fits {len(matches)} images in {folder}.")
        elif matches[0] in found:
            problems.append(f"{table}:{line}: {name} has a label already. An image takes one.")
        else:
            found[matches[0]] = label
    report_skipped(problems, "row")
    return {file: found[file] for file in files if file in found}


def _parts(path: Path | str) -> tuple[str, ...]:
    """The same from Windows, and from a Mac, which stores an accent apart from its letter."""
    return Path(unicodedata.normalize("NFKC", str(path)).replace("\\", "/")).parts

"""Which image files each split has, and their labels: from class folders, or else from a table."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from examplekit.errors import UserError, note
from examplekit.splits import SPLIT_NAMES, entries_of, named_splits, note_unused, visible_entries
from examplekit.tables import MissingColumns

from .image_files import is_readable
from .label_tables import is_table

Labels = dict[Path, str]
ReadTable = Callable[[Path, Path, list[Path]], Labels]  # from a table, a folder and its images

LAYOUT = (
    "Put the images in a folder per class, as in cats/1.png and dogs/1.png, or beside a CSV file "
    "with the columns file_name and label."
)


def find_labels(path: Path, read_table: ReadTable, problems: list[str]) -> dict[str, Labels]:
    """Images without a label are added to `problems`."""
    if is_table(path):
        return {"train": read_table(path, path.parent, _images_in(path.parent))}
    if not entries_of(path) and path.is_file():
        raise UserError(f"{path} is a file. If it is an archive, unpack it. {LAYOUT}")
    folders, images_in, used = _split_folders(path), cache(_images_in), set[Path]()
    found, unlabelled = dict[str, Labels](), set[Path]()
    for split in SPLIT_NAMES:
        folder = folders.get(split, path)
        if folders and split not in folders:  # its table may name some of the training images
            folder = folders["train"]
        files = images_in(folder)
        classes = {
            file: file.relative_to(folder).parts[0] for file in files if file.parent != folder
        }
        has_classes = len(set(classes.values())) > 1
        tables = [] if has_classes else _tables_of(split, path, folders.get(split))
        is_own = split in folders or split == "train"
        if not (tables or is_own):
            continue
        try:
            parts = [read_table(table, folder, files) for table in tables]
        except MissingColumns:
            if split == "train" and not classes:
                raise
            parts = []
        labels = {f: x for part in parts for f, x in part.items()} or (classes if is_own else {})
        if labels or split == "train":
            found[split] = labels
            unlabelled.update(files)
            used.update(tables)
        else:
            note(f"{path}: the {split} images have no labels, so they aren't used")
    unlabelled.difference_update(*found.values())
    problems += [f"{file}: is in no class's folder or table." for file in sorted(unlabelled)]
    if folders:
        note_unused(
            path, [*used, *(path / own.relative_to(path).parts[0] for own in folders.values())]
        )
    if not used and (tables := _tables_in(path)):
        note(f"the labels are the folders' names. To take a table's instead: --data {tables[0]}")
    return found


def _split_folders(path: Path) -> dict[str, Path]:
    """Empty if the folders are classes, of which one may be called train."""
    folders = [entry for entry in entries_of(path) if entry.is_dir()]
    try:
        named = named_splits(folders)
    except UserError:
        if any(folder.name.casefold() in SPLIT_NAMES["train"] for folder in folders):
            raise
        return {}  # as with freight_train and toy_train
    found = {split: _unwrapped(own[0]) for split, own in named.items() if len(own) == 1}
    if not named or len(found) < len(named):
        return {}
    train = found["train"]
    is_evident = train.name.casefold() in SPLIT_NAMES["train"] or len(found) > 1
    has_classes = any(entry.is_dir() for entry in entries_of(train))
    has_table = _tables_in(train) or any("train" in x.name.casefold() for x in _tables_in(path))
    return found if len(found) == len(folders) or (is_evident and has_classes) or has_table else {}


def _unwrapped(folder: Path) -> Path:
    """An archive may have been unpacked into a folder of its own name."""
    return folder / folder.name if entries_of(folder) == [folder / folder.name] else folder


def _tables_of(split: str, root: Path, folder: Path | None) -> list[Path]:
    """Those named after the split, or the one in its folder, or for training the one beside it."""
    named = named_splits(_tables_in(root))
    inside = _tables_in(folder) if folder else []
    return named.get(split) or (inside or _tables_in(root) * (split == "train"))[:1]


def _tables_in(folder: Path) -> list[Path]:
    """Any with "label" in its name comes first. Kaggle's sample answers are no labels."""
    tables = [e for e in entries_of(folder) if is_table(e) and "submission" not in e.name.lower()]
    return sorted(tables, key=lambda table: "label" not in table.name.lower())


def _images_in(folder: Path) -> list[Path]:
    files = [file for file in _files(folder, ()) if not (is_table(file) and file.parent == folder)]
    others = Counter(f.suffix.lower() or "no extension" for f in files if not is_readable(f))
    if others:
        note(f"{folder}: ignored {others.total()} other file(s): {', '.join(sorted(others))}")
    return list(filter(is_readable, files))


def _files(folder: Path, above: tuple[str, ...]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in above:
        raise UserError(f"{folder} links to a folder that it lies in. Remove the link.")
    for entry in visible_entries(folder):
        yield from _files(entry, (*above, real)) if entry.is_dir() else [entry]

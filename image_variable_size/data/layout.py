"""Which image files each split has, and their labels: from a table, or else from class folders."""

import os
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import combinations
from pathlib import Path

from examplekit.errors import UserError, note
from examplekit.older_runs import is_older_run, refuse
from examplekit.run_folder import CHECKPOINT, RUN_FILES
from examplekit.splits import (
    SPLIT_NAMES,
    entries_of,
    named_splits,
    note_unused,
    splits_in_name,
    visible_entries,
)
from examplekit.tables import MissingColumns

from .image_files import OTHER_FORMATS, is_readable
from .label_tables import TableOptions, is_table, mentions, read_labels

Labels = dict[Path, str]

LAYOUT = (
    "Put the images in a folder per class, as in cats/1.png and dogs/1.png, or beside a CSV file "
    f"with the columns file_name and label. {OTHER_FORMATS}"
)


def find_labels(path: Path, options: TableOptions, problems: list[str]) -> dict[str, Labels]:
    """Images without a label are added to `problems`."""
    if is_table(path):
        return {"train": read_labels(path, path.parent, _images_in(path.parent), options)}
    if not entries_of(path) and path.is_file():
        raise UserError(f"{path} is a file. If it is an archive, unpack it. {LAYOUT}")
    folders, images_in = _split_folders(path), cache(_images_in)
    found, unlabelled, tried = dict[str, Labels](), set[Path](), list[Path]()
    for split in SPLIT_NAMES:
        # A split with no folder of its own may have a table that names some of the training images.
        folder = folders.get(split) or folders.get("train", path)
        files, tables = images_in(folder), _tables_of(split, path, folders.get(split))
        is_own = split in folders or split == "train"
        if not (tables or is_own):
            continue
        tried += tables
        labels = _from_tables(split, tables, folder, files, options)
        if is_own and not labels:
            labels = _by_folder(folder, files)
            _require_images_in_each(folder, set(labels.values()))
        if labels or split == "train":
            found[split] = labels
            unlabelled.update(files)
        else:
            note(f"{path}: the {split} images have no labels, so they aren't used")
    unlabelled.difference_update(*found.values())
    problems += [f"{file}: is in no class's folder or table." for file in sorted(unlabelled)]
    _require_disjoint(found)
    used = [*tried, *(path / own.relative_to(path).parts[0] for own in folders.values())]
    note_unused(path, used, known=[] if folders else _entries_but_tables(path))
    return found


def _by_folder(folder: Path, files: list[Path]) -> Labels:
    return {file: file.relative_to(folder).parts[0] for file in files if file.parent != folder}


def _from_tables(
    split: str, tables: list[Path], folder: Path, files: list[Path], options: TableOptions
) -> Labels:
    """The labels that the tables give. Empty where the folders' names are meant."""
    by_folder = _by_folder(folder, files)
    if tables and len(set(by_folder.values())) > 1:  # these may be classes, or only parts
        naming = [] if is_older_run() else [t for t in tables if mentions(t, files, options)]
        if not naming:
            note(f"{tables[0]} is not read, so the labels are the folders' names")
        tables = naming
    try:
        labels = _read_tables(tables, folder, files, options)
    except MissingColumns as error:
        if split == "train" and not by_folder:
            raise
        if split == "train":  # a test table often comes without labels
            refuse(f"{error} To take the folders' names for labels, move the table away.")
        return {}
    # A table that only repeats some of the folders' names is no reason to leave images out.
    lists_a_split = any(map(splits_in_name, tables))
    is_redundant = labels.items() <= by_folder.items() and not (lists_a_split or is_older_run())
    return {} if is_redundant else labels


def _read_tables(
    tables: list[Path], folder: Path, files: list[Path], options: TableOptions
) -> Labels:
    """The labels of all tables that have the columns. It raises if none has them."""
    labels, errors = dict[Path, str](), []
    for table in tables:
        try:
            own = read_labels(table, folder, files, options)
        except MissingColumns as error:
            errors.append(error)
            continue
        for file in sorted(own.keys() & labels.keys()):
            if own[file] != labels[file]:
                refuse(
                    f"{file} is {own[file]} in {table}, but {labels[file]} in another table. "
                    "Move one table away, or name the right one with --data."
                )
        labels |= own
    if errors and not labels:
        raise errors[0]
    return labels


def _require_images_in_each(folder: Path, classes: set[str]) -> None:
    for entry in entries_of(folder):
        if classes and entry.is_dir() and entry.name not in classes and any(_files(entry, ())):
            refuse(
                f"{entry} holds no usable image, so its class would be lost. {OTHER_FORMATS} If "
                "it is no class, move it away."
            )


def _require_disjoint(found: dict[str, Labels]) -> None:
    for first, second in combinations(found, 2):
        if both := sorted(found[first].keys() & found[second].keys()):
            refuse(
                f"{len(both)} image(s), such as {both[0]}, are listed for both {first} and "
                f"{second}. Keep each in one table only."
            )


def _entries_but_tables(folder: Path) -> list[Path]:
    return [entry for entry in entries_of(folder) if not is_table(entry)]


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
    """Those named after the split, or those in its folder, or for training those beside it."""
    beside = _tables_in(root)
    named = named_splits(beside)
    if split in named:
        return named[split]
    inside = _tables_in(folder) if folder else []
    if is_older_run():  # which read one table at most
        return (inside or (beside if split == "train" else []))[:1]
    if split == "train":
        return inside or [table for table in beside if not splits_in_name(table)]
    return inside or [table for table in beside if not named and split in splits_in_name(table)]


def _tables_in(folder: Path) -> list[Path]:
    """Any with "label" in its name comes first. Kaggle's sample answers are no labels."""
    tables = [e for e in entries_of(folder) if is_table(e) and "submission" not in e.name.lower()]
    return sorted(tables, key=lambda table: "label" not in table.name.lower())


def _images_in(folder: Path) -> list[Path]:
    files = [file for file in _files(folder, ()) if not (is_table(file) and file.parent == folder)]
    others = Counter(f.suffix.lower() or "no extension" for f in files if not is_readable(f))
    if others:
        kinds = ", ".join(sorted(others))
        note(f"{folder}: ignored {others.total()} other file(s): {kinds}. {OTHER_FORMATS}")
    return list(filter(is_readable, files))


def _files(folder: Path, above: tuple[str, ...]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in above:
        raise UserError(f"{folder} links to a folder that it lies in. Remove the link.")
    # A run that was saved inside the data has a .pt file and plots, which are no samples.
    own_files = RUN_FILES if (folder / CHECKPOINT).exists() and not is_older_run() else ()
    for entry in visible_entries(folder):
        if entry.name in own_files:
            continue
        yield from _files(entry, (*above, real)) if entry.is_dir() else [entry]

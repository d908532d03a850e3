"""Find the train, validation and test splits in what `--data` names, and make missing ones."""

import hashlib
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from .errors import UserError, note

Sample = TypeVar("Sample")

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev"),
    "test": ("test", "testing"),
}
HELD_OUT_SHARE = 0.1


@dataclass
class Splits(Generic[Sample]):
    train: list[Sample]
    validation: list[Sample]
    test: list[Sample]

    def counts(self) -> dict[str, int]:
        return {name: len(getattr(self, name)) for name in SPLIT_NAMES}

    def fingerprint(self) -> str:
        """Changes with the samples: JSON values, arrays, or objects with an `identity()`."""
        digest = hashlib.sha256()
        for sample in (self.counts(), *self.train, *self.validation, *self.test):
            digest.update(json.dumps(sample, default=_as_json).encode())
        return digest.hexdigest()


def _as_json(part: Any) -> Any:
    return part.identity() if hasattr(part, "identity") else part.tolist()


def is_hidden(path: Path) -> bool:
    """What an operating system or a tool leaves in a folder."""
    name = path.name.casefold()
    return name.startswith((".", "~$")) or name in ("__macosx", "thumbs.db", "desktop.ini")


def visible_entries(folder: Path) -> list[Path]:
    # By name, as Windows would sort paths differently.
    return sorted((e for e in folder.iterdir() if not is_hidden(e)), key=lambda entry: entry.name)


def find_splits(path: Path) -> dict[str, Path]:
    """Where each split lies. A file, or a folder with no `train` in it, is all training data."""
    if not path.exists():
        raise UserError(f"{path} doesn't exist. Check the path.")
    entries = visible_entries(path) if path.is_dir() else []
    found = {}
    for split, names in SPLIT_NAMES.items():
        matches = [e for e in entries if (e.name if e.is_dir() else e.stem).casefold() in names]
        if len(matches) > 1:
            both = " and ".join(match.name for match in matches)
            raise UserError(f"{path}: {both} could each be the {split} split. Move one away.")
        if matches:
            found[split] = matches[0]
        elif split == "train":
            return {"train": path}
    unused = [entry.name for entry in entries if entry not in found.values()]
    if unused:
        note(f"{path}: not a split, so not read: {', '.join(unused)}")
    return found


def files_of_split(path: Path) -> list[Path]:
    """The file itself, or the files in a split's folder."""
    if not path.is_dir():
        return [path]
    entries = visible_entries(path)
    is_split = any(path.name.casefold() in names for names in SPLIT_NAMES.values())
    if not is_split:
        raise UserError(
            f"{path} holds no file or folder called train. Name one file, or call the files "
            "train, validation and test (with any extension)."
        )
    if not entries:
        raise UserError(f"{path} is empty. Put the split's files in it, or remove it.")
    for entry in entries:
        if entry.is_dir():
            raise UserError(f"{entry} is a folder inside a split. Move its files up one level.")
    return entries


def read_splits(path: Path, read: Callable[[Path], list[Sample]]) -> dict[str, list[Sample]]:
    """The samples of each split that is there, with `read` called on each of its files."""
    return {
        split: [sample for file in files_of_split(place) for sample in read(file)]
        for split, place in find_splits(path).items()
    }


def complete(found: dict[str, list[Sample]], seed: int, limit: int | None) -> Splits[Sample]:
    """Take each missing split from the training data, then keep `limit` training samples."""
    train = found["train"]
    missing = [split for split in SPLIT_NAMES if split not in found]
    if len(train) <= len(missing):
        raise UserError(
            f"The data has {len(train)} training sample(s), too few to also make a "
            f"{' and a '.join(missing)} split from. Give at least {len(missing) + 1}."
        )
    order = random.Random(seed).sample(range(len(train)), len(train))
    size = max(1, round(HELD_OUT_SHARE * len(train)))
    splits = dict(found)
    for split in missing:
        splits[split], order = [train[i] for i in sorted(order[:size])], order[size:]
        note(f"no {split} split, so {size} of the training samples are held out for it")
    splits["train"] = [train[i] for i in sorted(order[:limit])]
    return Splits(**splits)

"""Find the train, validation and test splits in what `--data` names, and make missing ones."""

import hashlib
import json
import random
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

from .errors import UserError, note
from .older_runs import refuse
from .text import format_suffix

Sample = TypeVar("Sample")

SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("validation", "val", "valid", "dev"),
    "test": ("test", "testing"),
}
HELD_OUT_SHARE = 0.1
_PARTS = "train", "validation", "spare", "test"
_DIGITS = 12
_DATA_SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".svm", ".parquet", ".arrow", ".txt"}


class RivalSplits(UserError):
    """Two files or folders could each be the same split."""


@dataclass
class Splits(Generic[Sample]):
    train: list[Sample]
    validation: list[Sample]
    test: list[Sample]
    spare: list[Sample] = field(default_factory=list)  # what --limit leaves out
    # What tells a sample from others on any machine: JSON values, arrays, or with a `content()`.
    identify: Callable[[Sample], Any] = lambda sample: sample

    def counts(self) -> dict[str, int]:
        return {name: len(getattr(self, name)) for name in SPLIT_NAMES}

    def digests(self) -> dict[str, str]:
        """For each split, a short hash of each sample, one after the other."""
        return {name: "".join(map(self._digest, getattr(self, name))) for name in _PARTS}

    def as_before(self, saved: dict[str, str]) -> "Splits[Sample]":
        """Split as the `saved` digests say, if only test samples have gone or changed since.

        One sample fewer would otherwise shuffle all splits that are cut by the seed.
        """
        pool = defaultdict(list)
        for sample in (sample for name in _PARTS for sample in getattr(self, name)):
            pool[self._digest(sample)].append(sample)
        parts: dict[str, Any] = {}
        for name in _PARTS:
            digests = re.findall("." * _DIGITS, saved[name])
            parts[name] = [pool[digest].pop(0) for digest in digests if pool[digest]]
            if name != "test" and len(parts[name]) < len(digests):
                return self
        parts["test"] += [sample for changed in pool.values() for sample in changed]
        fits = 0 < len(parts["test"]) <= len(saved["test"]) // _DIGITS
        return replace(self, **parts) if fits else self

    def _digest(self, sample: Sample) -> str:
        own = self.identify(sample)
        text = json.dumps(own.content() if hasattr(own, "content") else own, default=_as_json)
        return hashlib.sha256(text.encode()).hexdigest()[:_DIGITS]

    def fingerprint(self) -> str:
        """One hash of all samples, as version 1 checkpoints hold it."""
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


def named_splits(entries: list[Path]) -> dict[str, list[Path]]:
    """The entries that are called train, validation or test. Empty if none is for training.

    Failing that, the word may be a part of the name, as in seg_train and train-00000-of-00002.
    """

    def whole(entry: Path) -> list[str]:
        return [(entry.name if entry.is_dir() else entry.stem).casefold()]

    for names_of in (whole, _words):
        found = {
            split: matches
            for split, names in SPLIT_NAMES.items()
            if (matches := [entry for entry in entries if set(names_of(entry)) & set(names)])
        }
        if "train" in found:
            break
    else:
        return {}
    for split, matches in found.items():
        if len({re.sub(r"\d+", "", match.name) for match in matches}) > 1:  # but for shard numbers
            both = " and ".join(match.name for match in matches)
            raise RivalSplits(
                f"{matches[0].parent}: {both} could each be the {split} split. If they are its "
                f"parts, put them in a folder called {split}, or else keep only one."
            )
    for entry in entries:
        if len(both_splits := [split for split in found if entry in found[split]]) > 1:
            raise UserError(f"{entry} could be {' or '.join(both_splits)}. Rename it.")
    return found


def splits_in_name(entry: Path) -> list[str]:
    return [split for split, names in SPLIT_NAMES.items() if set(names) & set(_words(entry))]


def _words(entry: Path) -> list[str]:
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", entry.name).casefold())


def entries_of(path: Path) -> list[Path]:
    if not path.exists():
        raise UserError(f"{path} doesn't exist. Check the path.")
    return visible_entries(path) if path.is_dir() else []


def note_unused(path: Path, used: Iterable[Path], known: Iterable[Path] = ()) -> None:
    """Name what `path` holds besides its splits, and refuse what looks like more of them."""
    used = list(used)
    unused = sorted(set(entries_of(path)).difference(used, known))
    for entry in unused:
        splits = splits_in_name(entry)
        if splits and any(_is_of_a_kind(entry, other) for other in used):
            refuse(
                f"{entry} is named like {splits[0]} data, but wouldn't be read. Make it the split "
                f"called {splits[0]} or a part of it, or move it out of {path}."
            )
    if unused:
        note(f"{path}: not a split, so not read: {', '.join(entry.name for entry in unused)}")


def _is_of_a_kind(first: Path, second: Path) -> bool:
    if first.is_dir() or second.is_dir():
        return first.is_dir() and second.is_dir()
    return format_suffix(first) in {format_suffix(second), *_DATA_SUFFIXES}


def split_places(path: Path, known: Collection[Path] = ()) -> dict[str, list[Path]]:
    """Where each split lies. A file, or a folder with no `train` in it, is all training data."""
    if found := named_splits([entry for entry in entries_of(path) if entry not in known]):
        note_unused(path, (place for places in found.values() for place in places), known)
    elif path.is_dir() and not any(path.name.casefold() in n for n in SPLIT_NAMES.values()):
        raise UserError(
            f"{path} holds no file or folder called train. Name one file, or call the files "
            "train, validation and test (with any extension)."
        )
    return found or {"train": [path]}


def files_of_split(path: Path) -> list[Path]:
    """The file itself, or the files in a split's folder."""
    if not path.is_dir():
        return [path]
    entries = visible_entries(path)
    if not entries:
        raise UserError(f"{path} is empty. Put the split's files in it, or remove it.")
    for entry in entries:
        if entry.is_dir():
            raise UserError(f"{entry} is a folder inside a split. Move its files up one level.")
    return entries


def read_splits(
    path: Path,
    read: Callable[[Path], list[Sample]],
    is_companion: Callable[[Path], bool] = lambda file: False,
) -> dict[str, list[Sample]]:
    """The samples of each split that is there, with `read` called on each of its files.

    A companion is a file that `read` finds by itself, such as a text's translation.
    """
    found = {}
    for split, places in split_places(path, list(filter(is_companion, entries_of(path)))).items():
        files = [file for place in places for file in files_of_split(place)]
        if files != [path]:
            files = [file for file in files if not is_companion(file)]
        found[split] = [sample for file in files for sample in read(file)]
    return found


def complete(
    found: dict[str, list[Sample]],
    seed: int,
    limit: int | None,
    input_of: Callable[[Sample], Hashable] | None = None,
) -> Splits[Sample]:
    """Take each missing split from the training data, then keep `limit` training samples.

    Samples whose `input_of` is equal stay in one split, or the test would reward memorising.
    """
    train, splits = found["train"], dict(found)
    missing = [split for split in SPLIT_NAMES if split not in found]
    order = random.Random(seed).sample(range(len(train)), len(train))
    by_input = defaultdict(list)
    for index in order:
        by_input[input_of(train[index]) if input_of and missing else index].append(index)
    groups = list(by_input.values())
    if len(groups) <= len(missing):
        raise UserError(
            f"The data has {len(groups)} different training input(s), too few to also make a "
            f"{' and a '.join(missing)} split from. Give at least {len(missing) + 1}."
        )
    size = max(1, round(HELD_OUT_SHARE * len(train)))
    for split in missing:
        held_out, groups = _hold_out(groups, size)
        splits[split] = [train[i] for i in sorted(held_out)]
        note(f"no {split} split, so {len(held_out)} of the training samples are held out for it")
    left = {index for group in groups for index in group}
    order = [index for index in order if index in left]
    splits["train"] = [train[i] for i in sorted(order[:limit])]
    spare = [train[i] for i in sorted(order[len(splits["train"]) :])]
    return Splits(splits["train"], splits["validation"], splits["test"], spare)


def _hold_out(groups: list[list[int]], size: int) -> tuple[list[int], list[list[int]]]:
    """The first groups that fit into `size`, joined, and the other groups."""
    size = max(size, min(map(len, groups)))
    held_out: list[int] = []
    others: list[list[int]] = []
    for number, group in enumerate(groups, 1):
        is_spare = len(others) + len(groups) - number >= 2  # one each for test and training
        if len(held_out) + len(group) <= size and (is_spare or not held_out):
            held_out += group
        else:
            others.append(group)
    return held_out, others

"""Keep in-place writes right where a sample alone has a view, and the batch has something else.

The batch may have a copy. Each sample ends elsewhere, so `x[:, -1]` has to be gathered:

    last = x[:, -1]
    last += 1           alone this changes x too, but in the batch it can't
    return x            so x is stale, and reading it is refused

Or the batch may have a view of too much. Such a tensor is *cut*, and a write must leave its padding
alone:

    x    5 6 7        x[:, :-1]    5 6
         8 9 _                     8 9      the 9 is padding here, but a real value of x

Both are noted by storage, so they also hold for further views, for `.data` and in inference mode.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from .table import UnsupportedOperation


@dataclass
class _WriteCounter:
    count: int = 0


@dataclass
class _StorageNotes:
    # A storage shares this with the copies that stand for its views, and counts the writes to all.
    all_writes: _WriteCounter = field(default_factory=_WriteCounter)
    writes_seen: int = 0  # the count that this storage is up to date with
    is_cut: bool = False
    is_table: bool = False  # it was cut from a plain tensor, as in positions[:length]


_NOTES: WeakKeyDictionary[UntypedStorage, _StorageNotes] = WeakKeyDictionary()
_BLANK = _StorageNotes()


def storage_of(x: Tensor) -> UntypedStorage:
    return torch.func.debug_unwrap(x).untyped_storage()  # the wrappers of torch.func have none


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return storage_of(a) is storage_of(b)


def notes_on(x: Tensor) -> _StorageNotes:
    """What has been noted about the storage of `x`. Only read it."""
    if not _NOTES:  # as in most models, which are then spared the look-up
        return _BLANK
    return _NOTES.get(storage_of(x), _BLANK)


def _writable_notes_on(x: Tensor) -> _StorageNotes:
    return _NOTES.setdefault(storage_of(x), _StorageNotes())


def as_view_of(original: Tensor, result: Tensor) -> Tensor:
    """Return `result`, and note that for a sample alone it would be a view of `original`."""
    if not shares_memory(original, result):
        notes = _writable_notes_on(original)
        _NOTES[storage_of(result)] = _StorageNotes(notes.all_writes, notes.writes_seen)
    return result


def note_cut(x: Tensor) -> None:
    """Note that a view of `x` has real values of `x` in its padding."""
    notes = _writable_notes_on(x)
    notes.is_cut = True
    if not hasattr(x, "axes"):  # it is no `Ragged`
        notes.is_table = True


def note_write(x: Tensor) -> None:
    """Note an in-place write to `x`, which makes its copies stale."""
    notes = notes_on(x)
    if notes is not _BLANK:
        notes.all_writes.count += 1
        notes.writes_seen = notes.all_writes.count


def check_fresh(x: Tensor) -> None:
    """Refuse to read `x` if it has missed a write."""
    if not _NOTES:
        return
    notes = notes_on(x)
    if notes.writes_seen != notes.all_writes.count:
        raise UnsupportedOperation(
            "reads a tensor after a write to a view of it, or to its original. In the batch, the "
            "view is a copy"
        )

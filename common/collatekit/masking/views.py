"""Where a sample alone has a view, the batch may have a copy, or a view of too much.

`x[:, -1]` is gathered, so a write to it or to `x` doesn't reach the other, and reading that one is
then refused. `x[:, :-1]` has real values of `x` in its padding, which a write must leave alone.
This is noted by storage, so it holds for further views, for `.data` and in inference mode.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from .table import UnsupportedOperation


@dataclass
class _Notes:
    writes: list[int] = field(default_factory=lambda: [0])  # one count for a storage and its copies
    seen: int = 0
    is_cut: bool = False
    is_table: bool = False  # cut from a tensor that isn't tracked


_NOTES: WeakKeyDictionary[UntypedStorage, _Notes] = WeakKeyDictionary()
_NOTHING = _Notes()


def storage_of(x: Tensor) -> UntypedStorage:
    return torch.func.debug_unwrap(x).untyped_storage()  # the wrappers of torch.func have none


def notes_on(x: Tensor) -> _Notes:
    return (_NOTES.get(storage_of(x)) if _NOTES else None) or _NOTHING


def shares_memory(a: Tensor, b: Tensor) -> bool:
    return storage_of(a) is storage_of(b)


def as_view_of(original: Tensor, result: Tensor) -> Tensor:
    if not shares_memory(original, result):
        notes = _NOTES.setdefault(storage_of(original), _Notes())
        _NOTES[storage_of(result)] = _Notes(notes.writes, notes.seen)
    return result


def note_cut(x: Tensor) -> None:
    notes = _NOTES.setdefault(storage_of(x), _Notes())
    notes.is_cut, notes.is_table = True, notes.is_table or not hasattr(x, "axes")


def note_write(x: Tensor) -> None:
    if (notes := notes_on(x)) is not _NOTHING:
        notes.seen = notes.writes[0] = notes.writes[0] + 1


def check_fresh(x: Tensor) -> None:
    if _NOTES and (notes := notes_on(x)).seen != notes.writes[0]:
        raise UnsupportedOperation(
            "reads a tensor after a write to a view of it, or to its original. In the batch, the "
            "view is a copy"
        )

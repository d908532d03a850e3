"""Open a model's output, down to the tensors, numbers and texts in any object that it holds."""

from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.nested import Path, children, data_of
from ..containers import Packed, Padded
from ..inference.comparing import as_numbers

BATCHES = Padded, Packed, PackedSequence


def parts_of(value: Any) -> Mapping[Any, Any] | None:
    """What a list, a record or an object such as a key-value cache holds. None for a leaf."""
    if (parts := children(value)) is not None:
        return parts
    if isinstance(value, (Tensor, Enum, *BATCHES)) or callable(value):
        return None
    if hasattr(value, "__array__") or getattr(value, "__slots__", None):
        return None
    return getattr(value, "__dict__", None)


def leaves_of(value: Any, path: Path = (), parents: tuple = ()) -> Iterator[tuple[Path, Any]]:
    parts = parts_of(value)
    if parts is None:
        yield path, value
    elif id(value) not in parents:  # an object may point back at its owner
        for key, part in parts.items():
            yield from leaves_of(part, (*path, key), (*parents, id(value)))


def tensors_of(leaf: Any) -> list[Tensor]:
    """Its data, which for a number or an array is a new tensor."""
    if isinstance(leaf, (Tensor, *BATCHES)):
        return data_of(leaf)
    numbers = as_numbers(leaf)
    return [] if numbers is None else [numbers]


def opaque_parts(output: Any, alone: list[Any]) -> dict[Path, str]:
    """The type of each leaf that can't be opened, and isn't what a sample gives alone either."""
    own = [leaf for each in alone for _, leaf in leaves_of(each) if not tensors_of(leaf)]
    return {
        path: type(leaf).__name__
        for path, leaf in leaves_of(output)
        if not tensors_of(leaf) and not _is_among(leaf, own)
    }


def _is_among(leaf: Any, others: list[Any]) -> bool:
    try:
        return leaf in others
    except (RuntimeError, ValueError):  # it holds tensors or arrays, whose == gives no bool
        return False

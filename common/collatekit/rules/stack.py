"""`Stack` and `Keep`: the rules for fields that need no change of shape."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._core import assemble
from .._core.columns import Flat
from .._core.convert import flatten, from_flat, to_tensors
from .._core.errors import Place
from .._core.records import Kept
from .._core.shapes import align
from .base import Rule, require_dtype


@dataclass(frozen=True, repr=False)
class Stack(Rule[Tensor]):
    """A rule that stacks values of equal shape into one tensor [B, ...].

    Args:
        dtype: The dtype of the result. By default it follows the values.

    >>> Stack(torch.float32)([1, 0, 1])
    tensor([1., 0., 1.])
    """

    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        require_dtype(self)

    def collate(self, values: list[Any], place: Place) -> Tensor:
        return stack_values(values, self.dtype, self, place)

    def collate_flat(self, flat: Flat, place: Place) -> Tensor | None:
        return stack_flat(flat, self.dtype)


@dataclass(frozen=True, repr=False)
class Keep(Rule[list[Any]]):
    """A rule that keeps the values as they are, in a list with one entry for each sample.

    >>> Keep()([[1, 2], [3]])
    [[1, 2], [3]]
    """

    def collate(self, values: list[Any], place: Place) -> list[Any]:
        return Kept(values)


def stack_values(
    values: list[Any], dtype: torch.dtype | None, rule: object, place: Place
) -> Tensor:
    if not values:
        return torch.empty(0, dtype=dtype)
    flat = flatten(values)
    if flat and (fast := stack_flat(flat, dtype)) is not None:
        return fast
    return assemble.stack(align(to_tensors(values, dtype, place), (), rule, place))


def stack_flat(flat: Flat, dtype: torch.dtype | None) -> Tensor | None:
    if flat.lengths is not None and (flat.lengths != flat.lengths[0]).any():
        return None
    numbers = from_flat(flat, dtype)
    if numbers is None:
        return None
    # A copy owns its memory. NumPy's can't be resized, as `out=` and resize_() need.
    return (numbers if flat.lengths is None else numbers.view(len(flat.lengths), -1)).clone()

"""`Stack` and `Keep`: the rules for fields that need no change of shape."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import assemble
from ..convert import flat_numbers, join_lists, to_tensors
from ..errors import Place
from ..records import Kept
from ..shapes import align
from .base import Rule, require_dtype


@dataclass(frozen=True, repr=False)
class Stack(Rule[Tensor]):
    """Stack values of equal shape, as `dtype` if one is given."""

    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        require_dtype(self)

    def collate(self, values: list[Any], place: Place) -> Tensor:
        return stack_values(values, self.dtype, self, place)


@dataclass(frozen=True, repr=False)
class Keep(Rule[list[Any]]):
    """Keep the values as they are, in a list."""

    def collate(self, values: list[Any], place: Place) -> list[Any]:
        return Kept(values)


def stack_values(
    values: list[Any], dtype: torch.dtype | None, rule: object, place: Place
) -> Tensor:
    if not values:
        return torch.empty(0, dtype=dtype)
    numbers = flat_numbers(values, dtype)
    if numbers is not None:
        return numbers
    joined = join_lists(values, dtype)
    if joined is not None and len(set(map(len, values))) == 1:
        return joined.view(len(values), -1)
    return assemble.stack(align(to_tensors(values, dtype, place), (), rule, place))

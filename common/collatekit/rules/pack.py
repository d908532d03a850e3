"""`Pack`: samples end to end, and the offsets between them."""

from bisect import bisect_right
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core import assemble
from .._core.advice.calls import Call
from .._core.columns import Flat
from .._core.convert import SEQUENCES, describe, flatten, from_flat
from .._core.errors import Place
from .._core.shapes import align
from ..containers import Packed
from .base import AnyRule, Rule, apply_rule, check_rule, dense_tensors, require, require_dtype


@dataclass(frozen=True, repr=False)
class Pack(Rule[Packed]):
    """A rule that joins the samples end to end, with no padding, and gives a `Packed`.

    Args:
        each: For samples that are lists, a rule that collates the items of all those lists. Use
            `Keep()` for strings, `Pad()` for lists of tokens, and `Collate()` for dicts.
        dim: The dim of one sample that varies, along which they are joined. With `each` it is 0.
        dtype: The dtype of the values. By default it follows them. With `each`, give it to that
            rule instead.

    >>> batch = Pack()([[5, 6, 7], [8]])
    >>> batch.values.tolist(), batch.offsets.tolist()
    ([5, 6, 7, 8], [0, 3, 4])
    """

    each: AnyRule | None = None
    _: KW_ONLY
    dim: int = 0
    dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        require(isinstance(self.dim, int), self, "dim", "an integer")
        require_dtype(self)
        if self.each is not None:
            check_rule(self.each, "Pack's each")
            require(self.dim == 0, self, "dim", "0 when each is given")
            require(self.dtype is None, self, "dtype", "set on the inner rule when each is given")
            keeps_count = not getattr(self.each, "skip_none", False)
            require(keeps_count, self, "each", "a rule that skips no items")

    def carry_over(self, advised: Call) -> Call:
        if self.each is None:  # the user wants no padding
            return advised.packed()
        return self.each.carry_over(advised) if isinstance(self.each, Rule) else advised

    def collate(self, values: list[Any], place: Place) -> Packed:
        if self.each is not None:
            return self._collate_items(self.each, values, place)
        flat = flatten(values) if values else None
        if flat and (fast := self.collate_flat(flat, place)) is not None:
            return fast
        tensors = dense_tensors(values or [[]], self.dtype, self, place, dims=(self.dim,))
        tensors = align(tensors, (self.dim,), self, place)
        lengths = [tensor.shape[self.dim] for tensor in tensors]
        joined = assemble.concatenate(tensors, self.dim, sum(lengths))
        return Packed(joined, _offsets(lengths[: len(values)]), self.dim)

    def collate_flat(self, flat: Flat, place: Place) -> Packed | None:
        if flat.lengths is None or self.each is not None or self.dim not in (0, -1):
            return None
        joined = from_flat(flat, self.dtype)
        return None if joined is None else Packed(joined.clone(), _offsets(flat.lengths), self.dim)

    def _collate_items(self, each: AnyRule, values: list[Any], place: Place) -> Packed:
        for position, value in enumerate(values):
            if not isinstance(value, SEQUENCES) and not getattr(value, "ndim", 0):
                raise place.misfit(
                    f"{place.name(position)} is {describe(value)}, and {self!r} needs a list, "
                    "even of one item or none."
                )
        lengths = list(map(len, values))
        starts = [0, *accumulate(lengths)]

        def item_name(item: int) -> str:
            owner = bisect_right(starts, item) - 1
            return f"item {item - starts[owner]} of {place.name(owner)}"

        items = list(chain.from_iterable(values))
        return Packed(apply_rule(each, items, place._replace(name=item_name)), _offsets(lengths))


def _offsets(lengths: list[int] | np.ndarray) -> Tensor:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return torch.from_numpy(offsets)

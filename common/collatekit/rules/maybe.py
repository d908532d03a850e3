"""`Maybe`: a field that only some samples have."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from .._core.advice.calls import Call
from .._core.errors import Place
from ..containers import Packed
from .base import AnyRule, Rule, apply_rule, check_rule, require


@dataclass(frozen=True, repr=False)
class Maybe(Rule[Packed]):
    """A rule for a field that is missing or None in some samples. It gives a `Packed`.

    The lengths are 1 for the samples that have the field, and 0 for the others. So `sum()` gives a
    row for each sample, with 0 for the others. In a plain batch, name the field in `masks`, or its
    rows would no longer line up with the samples.

    Args:
        rule: The rule for the values that are present. What it gives becomes the `values`.
        shape: The shape of one sample's row in what `rule` gives, such as (3,), or () for a
            number. It is needed to pool a batch in which no sample has the field.

    >>> from collatekit import Stack
    >>> batch = Maybe(Stack())([61, None, 48])
    >>> batch.values.tolist(), batch.lengths.tolist(), batch.sum().tolist()
    ([61, 48], [1, 0, 1], [61, 0, 48])
    """

    rule: AnyRule
    _: KW_ONLY
    shape: Sequence[int] | None = None

    def __post_init__(self) -> None:
        check_rule(self.rule, "Maybe's rule")
        require(not getattr(self.rule, "skip_none", False), self, "rule", "without skip_none")
        if self.shape is not None:
            is_shape = isinstance(self.shape, tuple | list) and all(
                isinstance(size, int) and size >= 0 for size in self.shape
            )
            require(is_shape, self, "shape", "a tuple of sizes, such as (3,), or () for a number")

    def carry_over(self, advised: Call) -> Call:
        inner = advised.inner if advised.name == "Maybe" else advised
        if isinstance(self.rule, Rule):
            inner = self.rule.carry_over(inner)
        keeps_shape = self.shape is not None and inner.name == "Stack"
        return Call("Maybe", inner, {"shape": self.shape} if keeps_shape else {})

    def collate(self, values: list[Any], place: Place) -> Packed:
        present = [position for position, value in enumerate(values) if value is not None]
        own = place._replace(name=lambda i: place.name(present[i]))
        offsets = torch.tensor([0, *(value is not None for value in values)]).cumsum(0)
        if present:
            items = apply_rule(self.rule, [values[i] for i in present], own)
        else:
            items = self._without_samples(own)
        if 0 < len(present) < len(values):
            self._check_rows_keep_their_samples(items, values, place)
        batch = Packed(items, offsets)
        if self.shape is not None:
            self._check_shape(items, tuple(self.shape), place)
        elif not present:
            batch._absent = place.dotted
        return batch

    def _check_rows_keep_their_samples(self, items: Any, values: list[Any], place: Place) -> None:
        if place.masked is None or place.dotted in place.masked:
            return
        if isinstance(items, Packed) or self.rule is torch.cat:
            return  # joined values never pass for one row per sample
        if isinstance(items, torch.Tensor) and items.dim() > 3:
            return  # images, which a vision-language model matches to its image tokens itself
        missing = next(position for position, value in enumerate(values) if value is None)
        add_mask = f"add masks={{{place.dotted!r}: 'is_present'}}"
        if not place.path or isinstance(place.path[-1], int):  # a mask needs a dict to go in
            add_mask = "return a dict from __getitem__ and name this field in masks="
        raise place.error(
            f"{place.name(missing)} has no value, so with plain=True and no mask the rows would "
            "no longer line up with the batch.",
            f"{add_mask}, or leave out plain=True. If the model finds each row's sample itself, as "
            "a vision-language model does, use Maybe(Pack()) on values with a leading dim, such as "
            "image[None].",
        )

    def _without_samples(self, place: Place) -> Any:
        is_replaced = self.shape is not None or place.masked is not None
        if is_replaced and not isinstance(self.rule, Rule):
            items = torch.empty(0)  # a function such as torch.stack would fail on an empty list
        else:
            items = apply_rule(self.rule, [], place)
        if self.shape is not None and isinstance(items, Tensor):
            return items.new_empty(0, *self.shape)
        return items

    def _check_shape(self, items: Any, shape: tuple[int, ...], place: Place) -> None:
        if not isinstance(items, Tensor):
            raise place.error(
                f"{self!r} has a shape, but its rule gives no tensor.",
                "leave out shape=, which is for rules such as Stack() and Resize(size).",
            )
        if items.shape[1:] != shape:
            raise place.error(
                f"each value has the shape {tuple(items.shape[1:])}, and the rule is {self!r}.",
                f"correct the values, or pass shape={tuple(items.shape[1:])}.",
            )

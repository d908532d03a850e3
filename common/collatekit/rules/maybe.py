"""`Maybe`: a field that only some samples have."""

from dataclasses import dataclass
from typing import Any

import torch

from .._core.advice.calls import Call
from .._core.errors import Place
from ..containers import Packed
from .base import AnyRule, Rule, apply_rule, check_rule, require


@dataclass(frozen=True, repr=False)
class Maybe(Rule[Packed]):
    """Apply `rule` to the samples whose field is neither missing nor None.

    >>> from collatekit import Stack
    >>> batch = Maybe(Stack())([61, None, 48])
    >>> batch.values.tolist(), batch.lengths.tolist(), batch.sum().tolist()
    ([61, 48], [1, 0, 1], [61, 0, 48])
    """

    rule: AnyRule

    def __post_init__(self) -> None:
        check_rule(self.rule, "Maybe's rule")
        require(not getattr(self.rule, "skip_none", False), self, "rule", "without skip_none")

    def carry_over(self, advised: Call) -> Call:
        inner = advised.inner if advised.name == "Maybe" else advised
        return Call("Maybe", self.rule.carry_over(inner) if isinstance(self.rule, Rule) else inner)

    def collate(self, values: list[Any], place: Place) -> Packed:
        present = [position for position, value in enumerate(values) if value is not None]
        own = Place(place.path, lambda i: place.name(present[i]))
        offsets = torch.tensor([0, *(value is not None for value in values)]).cumsum(0)
        return Packed(apply_rule(self.rule, [values[i] for i in present], own), offsets)

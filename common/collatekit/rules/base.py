"""What the rules share: how they are called, printed, and checked when they are made."""

import dataclasses
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .._core.advice import explain
from .._core.advice.calls import Call, Rules, as_collate
from .._core.columns import Flat
from .._core.convert import describe, to_tensors
from .._core.errors import CollateError, Misfit, Place
from .._core.paths import AnyRule
from .._core.records import Kept

Result = TypeVar("Result")


class Rule(ABC, Generic[Result]):
    """A function of a list that also knows which field it works on, for its errors."""

    def __call__(self, values: Sequence[Any]) -> Result:
        """Return the batch for `values`, a list with one value for each sample."""
        samples = list(values)
        try:
            return self.collate(samples, Place())
        except Misfit as misfit:
            raise explain(misfit, samples, self._replacement) from None

    def _replacement(self, advised: Rules) -> Call:
        return self.carry_over(advised[()]) if () in advised else as_collate(advised)

    def carry_over(self, advised: Call) -> Call:
        """Return the `advised` rule, with those of this one's settings that weren't at fault."""
        return advised

    @abstractmethod
    def collate(self, values: list[Any], place: Place) -> Result:
        """Return the batch for `values` inside a `Collate`. Errors name the field at `place`."""

    def collate_flat(self, flat: Flat, place: Place) -> Result | None:
        """Return what `collate` would, from numbers that are joined already in `flat`.

        None leaves the work to `collate`. Errors name the field at `place`.
        """
        return None

    def __repr__(self) -> str:
        """The call that makes this rule, without the arguments left at their defaults."""
        arguments = []
        for field in dataclasses.fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if value != field.default or type(value) is not type(field.default):  # as in Pad(0)
                keyword = field.kw_only or field.name in ("value", "dtype")
                arguments.append(f"{field.name}={value!r}" if keyword else repr(value))
        return f"{type(self).__name__}({', '.join(arguments)})"


def apply_rule(rule: AnyRule, values: list[Any], place: Place) -> Any:
    if isinstance(rule, Rule):
        return rule.collate(values, place)
    try:
        result = rule(values)
    except CollateError as error:  # from a rule that the user's function called
        raise CollateError(f"{place.prefix}{error}") from error
    return Kept(result) if type(result) is list and len(result) == len(values) else result


def check_rule(rule: object, role: str) -> None:
    if isinstance(rule, type) and issubclass(rule, Rule):
        raise CollateError(f"{role} is a class.\nFix: call it, as in {rule.__name__}().")
    if not callable(rule):
        raise CollateError(
            f"{role} is {describe(rule)}.\n"
            "Fix: use Pad(), Pack(), Resize(size), Stack(), Keep() or a function of a list."
        )


def dense_tensors(
    values: list[Any],
    dtype: torch.dtype | None,
    rule: object,
    place: Place,
    for_classes: bool = False,
    dims: Sequence[int] = (),
) -> list[Tensor]:
    tensors = to_tensors(values, dtype, place, for_classes, dims)
    if tensors[0].is_sparse:
        raise place.error(
            f"{place.name(0)} is a sparse tensor, and {rule!r} would have to make it dense.",
            "leave the field without a rule if the shapes are equal. Else return its indices() "
            "and values() as two fields and Pack them, or call to_dense() yourself.",
        )
    return tensors


def permuted(
    tensors: list[Tensor], order: Sequence[int], rule: object, place: Place
) -> list[Tensor]:
    for position, x in enumerate(tensors):
        if x.dim() != len(order) and x.shape != (0,):
            shape = list(x.shape)
            raise place.misfit(f"{place.name(position)} is {shape}, which {rule!r} can't permute.")
    return [x if x.shape == (0,) else x.permute(*order) for x in tensors]


def spread(setting: int | Sequence[int], count: int) -> tuple[int, ...]:
    """A setting given once or per dim, as a tuple."""
    if isinstance(setting, tuple | list | range):
        return tuple(map(operator.index, setting))
    return (operator.index(setting),) * count  # type: ignore[arg-type]


def integers(
    rule: object, name: str, count: int | None = None, minimum: float = -math.inf
) -> tuple[int, ...]:
    try:
        numbers = spread(getattr(rule, name), count or 1)
    except TypeError:
        numbers = ()
    valid = bool(numbers) and count in (None, len(numbers)) and min(numbers) >= minimum
    wanted = f"an integer from {minimum} up, or one per dim" if count else "one or more integers"
    require(valid, rule, name, wanted)
    return numbers


def require_dtype(rule: Any) -> None:
    require(isinstance(rule.dtype, torch.dtype | None), rule, "dtype", "a torch dtype")


def require_permutation(rule: Any) -> None:
    if rule.permute is not None:
        order = integers(rule, "permute")
        require(sorted(order) == list(range(len(order))), rule, "permute", "like (2, 0, 1)")


def require(condition: bool, rule: object, name: str, wanted: str) -> None:
    if not condition:
        got = getattr(rule, name)
        raise CollateError(f"{type(rule).__name__} got {name}={got!r}.\nFix: it must be {wanted}.")

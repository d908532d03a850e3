"""`Extent`: what a model gets when it reads a padded dim's size. It holds one number per sample.

It is no int, so that the padded size can't slip into a computation unnoticed.
"""

import math
import numbers
import operator
from collections.abc import Callable, Iterable
from typing import Any

from .table import HANDLERS, Func, UnsupportedOperation, dispatch


class Extent:
    __slots__ = ("uniform", "values")

    def __init__(self, values: Iterable[Any]) -> None:
        self.values = tuple(values)
        self.uniform = len(set(self.values)) == 1

    def map(self, function: Callable[[Any], Any]) -> "Extent":
        results = {value: function(value) for value in set(self.values)}
        return Extent(map(results.__getitem__, self.values))

    def single(self) -> Any:
        """The number that all samples share. Python code can't go two ways at once."""
        if not self.uniform:
            raise UnsupportedOperation(
                f"needs one number from a tensor's shape, and the samples give {self!r}"
            )
        return self.values[0]

    def __bool__(self) -> bool:
        return bool(self.map(bool).single())

    def __index__(self) -> int:
        return operator.index(self.single())

    def __int__(self) -> int:
        return int(self.map(int).single())

    def __float__(self) -> float:
        return float(self.single())

    def __hash__(self) -> int:
        return hash(self.single())

    def __repr__(self) -> str:
        return f"Extent{list(self.values[:8])}{'...' * (len(self.values) > 8)}"

    @classmethod
    def __torch_function__(
        cls,
        func: Func,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func not in HANDLERS and set(types) == {Extent}:  # such as torch.arange(width)
            args, kwargs = substitute((args, kwargs or {}), Extent, Extent.single)
            return func(*args, **(kwargs or {}))
        return dispatch(func, args, kwargs or {})


def _binary(function: Callable[[Any, Any], Any]) -> Callable[[Extent, Any], Any]:
    def method(self: Extent, other: Any) -> Any:
        if isinstance(other, Extent):
            return Extent(map(function, self.values, other.values))
        if isinstance(other, numbers.Real):
            return self.map(lambda value: function(value, other))
        return NotImplemented

    return method


def _add_operators() -> None:
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"):
        function = getattr(operator, f"__{name}__")
        setattr(Extent, f"__{name}__", _binary(function))
        setattr(Extent, f"__r{name}__", _binary(lambda a, b, f=function: f(b, a)))  # type: ignore[misc]
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Extent, f"__{name}__", _binary(getattr(operator, name)))
    for unary in (operator.neg, abs, round, math.ceil, math.floor, math.trunc):
        setattr(Extent, f"__{unary.__name__}__", lambda self, f=unary: self.map(f))


_add_operators()


class Shape(tuple[Any, ...]):
    """Stands in for torch.Size, which holds only ints."""

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return Shape(part) if isinstance(index, slice) else part


def substitute(value: Any, kinds: Any, function: Callable[[Any], Any]) -> Any:
    """`value`, with `function` applied to each instance of `kinds` in it."""
    if isinstance(value, kinds):
        return function(value)
    if isinstance(value, tuple | list):
        parts = [substitute(part, kinds, function) for part in value]
        return parts if isinstance(value, list) else tuple(parts)
    if isinstance(value, dict):
        return {key: substitute(part, kinds, function) for key, part in value.items()}
    if isinstance(value, slice):
        return slice(*substitute((value.start, value.stop, value.step), kinds, function))
    return value


def find(value: Any, kinds: Any) -> list[Any]:
    found: list[Any] = []
    substitute(value, kinds, found.append)
    return found


def padded_size(size: Any) -> Any:
    return max(size.values) if isinstance(size, Extent) else size

"""What a model gets when it reads a shape: an `Extent` holds one number per sample."""

import math
import numbers
import operator
import sys
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import torch

from .table import UnsupportedOperation
from .tape import Column
from .torch_private import function_mode_is_on

_SCALARS = {int, float, bool, str, type(None)}


class _SymbolicInt(int, torch.SymInt): ...  # type: ignore[misc]


class Extent:
    """It says that it is a number, but is none, so the padded size can't slip into torch unseen."""

    __slots__ = ("counts_batch", "origin", "values")

    def __init__(self, values: Any, origin: Any = (), counts_batch: bool = False) -> None:
        self.values: Any = values if type(values) is Column else tuple(values)
        self.origin = origin  # the merged axis that it was read from
        self.counts_batch = counts_batch or bool(origin)  # as B * L does

    @property
    def examples(self) -> tuple[Any, ...]:
        """To tell the type, and for messages."""
        return self.values.probes if type(self.values) is Column else self.values

    @property
    def uniform(self) -> bool:
        return self.values.uniform if type(self.values) is Column else len(set(self.values)) == 1

    def map(self, function: Callable[[Any], Any]) -> "Extent":
        return each(function, self)

    def single(self) -> Any:
        """The number that all samples share. Python code can't go two ways at once."""
        first = self.examples[0]
        if not (self.values.is_always(first) if type(self.values) is Column else self.uniform):
            raise UnsupportedOperation(
                f"needs one number from a tensor's shape, and the samples give {self!r}"
            )
        return first

    # Torch's parser takes an object with __torch_function__ for a whole argument, and so rejects
    # zeros(L, D). It does know symbolic ints. So while a mode is there to catch the call, this
    # poses as one. With no mode, as in a gradient hook, it has to speak up itself.
    def is_symbolic(self) -> bool:
        return type(self.examples[0]) is int and function_mode_is_on()

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # which isinstance(size, int) also asks for
        return _SymbolicInt if self.is_symbolic() else type(self.examples[0])

    @property
    def node(self) -> Any:  # what torch would compute with
        raise UnsupportedOperation(f"needs one number, and gets the sizes {self!r}")

    def __reduce_ex__(self, protocol: Any) -> tuple[type, tuple[Any, ...]]:
        return Extent, (self.values,)

    def __bool__(self) -> bool:
        return bool(self.map(bool).single())

    def __index__(self) -> int:
        # Torch tries this on any argument, so a float is no refusal.
        operator.index(self.examples[0])
        return operator.index(self.single())

    def __int__(self) -> int:
        return int(self.map(int).single())

    def __float__(self) -> float:
        return float(self.single())

    def __hash__(self) -> int:
        # einops' cache would hand these sizes to other calls. On a TypeError it does without.
        if not self.uniform or sys._getframe(1).f_globals.get("__package__") == "einops":
            raise TypeError(f"{self!r} can't be a key")
        return hash(self.single())

    def __repr__(self) -> str:
        return f"Extent{list(self.examples[:8])}{'...' * (len(self.examples) > 8)}"


def each(function: Callable[..., Any], *numbers: Any) -> Any:
    """`function` of each sample's own `numbers`. All arithmetic on sizes goes through here."""
    columns = [n.values for n in numbers if type(n) is Extent]
    if not columns:
        return function(*numbers)
    if len(set(map(len, columns))) > 1:
        raise UnsupportedOperation(f"needs one batch, and gets {' and '.join(map(repr, numbers))}")
    if all(type(column) is Column for column in columns):
        operands = [n.values if type(n) is Extent else n for n in numbers]
        return Extent(columns[0].tape.record(function, operands))
    return Extent(map(function, *(n.values if type(n) is Extent else repeat(n) for n in numbers)))


def _counts_batch(size: Any) -> bool:
    return type(size) is BatchSize or getattr(size, "counts_batch", False)


def _binary(
    function: Callable[[Any, Any], Any], is_product: bool = False
) -> Callable[[Extent, Any], Any]:
    def method(self: Extent, other: Any) -> Any:
        if not isinstance(other, Extent | numbers.Real):
            return NotImplemented
        result = each(function, self, other)
        result.counts_batch = is_product and any(map(_counts_batch, (self, other)))
        return result

    return method


def _add_operators() -> None:
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"):
        function = getattr(operator, f"__{name}__")
        setattr(Extent, f"__{name}__", _binary(function, name == "mul"))
        setattr(Extent, f"__r{name}__", _binary(lambda a, b, f=function: f(b, a), name == "mul"))  # type: ignore[misc]
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        setattr(Extent, f"__{name}__", _binary(getattr(operator, name)))
    for unary in (operator.neg, abs, round, math.ceil, math.floor, math.trunc):
        setattr(Extent, f"__{unary.__name__}__", lambda self, f=unary: self.map(f))


_add_operators()


class BatchSize(int):
    """An int that tells `zeros(B, L)` and `expand(B, -1)` which of their dims is the batch."""


class Shape(tuple[Any, ...]):
    """Stands in for torch.Size, which holds only ints."""

    __class__ = torch.Size  # type: ignore[assignment]

    def numel(self) -> Any:
        return math.prod(sorted(self, key=lambda size: type(size) is not Extent))  # B stays marked

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return Shape(part) if isinstance(index, slice) else part

    def __add__(self, other: Any) -> Any:
        return Shape((*self, *other))

    def __radd__(self, other: Any) -> Any:
        return Shape((*other, *self))

    def __reduce_ex__(self, protocol: Any) -> tuple[type, tuple[Any, ...]]:
        return Shape, (tuple(self),)


def for_all(condition: Any) -> bool:
    if type(condition) is not Extent:
        return bool(condition)
    values = condition.values
    return values.is_always(True) if type(values) is Column else all(values)


def varies(size: Any) -> bool:
    return type(size) is Extent and not size.uniform


def substitute(value: Any, kinds: Any, function: Callable[[Any], Any]) -> Any:
    """The arguments of a torch call, with `function` applied to each instance of `kinds`."""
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


def find(values: Iterable[Any], kinds: Any) -> list[Any]:
    """What `substitute` would replace. Every torch call is searched, so this builds nothing."""
    found = []
    for value in values:
        if (kind := type(value)) in _SCALARS:
            continue
        if issubclass(kind, kinds):
            found.append(value)
        elif issubclass(kind, (tuple, list, dict)):
            found += find(value.values() if isinstance(value, dict) else value, kinds)
        elif kind is slice:
            found += find((value.start, value.stop, value.step), kinds)
    return found

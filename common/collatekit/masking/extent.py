"""What a model gets when it reads a shape: an `Extent` holds one number per sample."""

import inspect
import math
import numbers
import operator
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any, NoReturn

import numpy as np
import torch

from .forward_pass import current_pass, in_forward_pass
from .memoizing import is_calling_lru_cache
from .symbolic_sizes import SymbolicSize
from .table import NeedsOneNumber, UnsupportedOperation, withdraw
from .torch_private import function_mode_is_on, in_backward_pass

_SCALARS = {int, float, bool, str, type(None)}
_DIVISIONS = (operator.truediv, operator.floordiv)


class _SymbolicInt(int, torch.SymInt): ...  # type: ignore[misc]


class SampleTooSmall(UnsupportedOperation):
    """A sample fails alone as well, so no way of running the batch can help."""


class _UnhashableSize(NeedsOneNumber, TypeError):
    """Code that catches this as a TypeError does without its cache, which is exact."""


class SizeNode:
    """What torch's C++ code holds of an `Extent`. It can hand it on, but not compute with it."""

    def __init__(self, extent: "Extent") -> None:
        self.extent = extent

    def is_int(self) -> bool:
        return True

    def is_nested_int(self) -> bool:
        return False

    def maybe_as_int(self) -> None:
        return None

    def __getattr__(self, name: str) -> NoReturn:
        raise NeedsOneNumber(f"needs one number, and gets the sizes {self.extent!r}")


class Extent:
    """The size of a ragged dim, or the result of arithmetic on one: a number for each sample.

    `isinstance` takes it for an int or a float, but it is neither, so the padded size can't slip
    into torch unseen. Where Python needs one number, the samples must agree.
    """

    __slots__ = ("formula", "is_key", "origin", "values")

    def __init__(self, values: Any, origin: Any = ()) -> None:
        self.values: Any = values if type(values) is SymbolicSize else tuple(values)
        self.origin = origin  # the merged axis that it was read from
        self.formula: Any = None  # the function and its operands, if the batch size is among them
        self.is_key = False

    @property
    def counts_batch(self) -> bool:
        """Whether the batch size is in it, as in B * L. counts.py says what that means."""
        return bool(self.formula or self.origin)

    def alone(self, divisors_too: bool) -> Any:
        """What it is in a batch of one. With `divisors_too`, a bare divisor of B counts as B."""
        batch_size = len(self.values)
        if self.origin:
            return each(operator.floordiv, Extent(self.values), batch_size)
        if not self.formula:
            return self
        function, operands = self.formula
        own = [1 if type(n) is BatchSize else n for n in operands]
        if divisors_too and function in _DIVISIONS and type(own[1]) is int and own[1] == batch_size:
            own[1] = 1
        return each(function, *(n.alone(divisors_too) if type(n) is Extent else n for n in own))

    @property
    def examples(self) -> tuple[Any, ...]:
        """The numbers, or made-up ones while a graph is traced. For types and messages."""
        return self.values.examples if type(self.values) is SymbolicSize else self.values

    @property
    def uniform(self) -> bool:
        """Whether all samples have the same number."""
        if type(self.values) is SymbolicSize:
            return self.values.uniform
        return len(set(self.values)) == 1

    def map(self, function: Callable[[Any], Any]) -> "Extent":
        return each(function, self)

    def single(self) -> Any:
        """The number that all samples share. Python code can't go two ways at once."""
        first = self.examples[0]
        is_traced = type(self.values) is SymbolicSize
        is_shared = self.values.is_always(first) if is_traced else self.uniform
        if not is_shared:
            raise NeedsOneNumber(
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
    def node(self) -> "SizeNode":
        return SizeNode(self)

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

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.array(self.single())

    def __hash__(self) -> int:
        if self.uniform:
            self.is_key = True
            return hash(self.single())
        if is_calling_lru_cache(inspect.currentframe().f_back):  # type: ignore[union-attr, arg-type]
            return hash((self.values, self.origin))
        refusal = _UnhashableSize(f"needs one number for a key, and gets {self!r}")
        withdraw(refusal)
        raise refusal

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, Extent | numbers.Real):
            return NotImplemented
        if self.is_key and not self._may_share_cache_entry(other):
            return False
        is_same_int = type(other) is int and other == self.examples[0]
        if self.is_key and is_same_int and function_mode_is_on():
            current_pass().cached_sizes[self.examples[0]] = self  # the cache may hand that int back
        return each(operator.eq, self, other)

    def _may_share_cache_entry(self, other: Any) -> bool:
        """What a cache has stored under this size is tied to its batch, and is for no other."""
        if type(other) is not Extent:
            return in_forward_pass() or in_backward_pass()
        is_alike = len(other.values) == len(self.values) and other.origin == self.origin
        return is_alike or not other.is_key

    def __repr__(self) -> str:
        return f"Extent{list(self.examples[:8])}{'...' * (len(self.examples) > 8)}"


def each(function: Callable[..., Any], *numbers: Any) -> Any:
    """`function` of each sample's own `numbers`. All arithmetic on sizes goes through here."""
    columns = [n.values for n in numbers if type(n) is Extent]
    if not columns:
        return function(*numbers)
    if len(set(map(len, columns))) > 1:
        raise NeedsOneNumber(f"needs one batch, and gets {' and '.join(map(repr, numbers))}")
    if all(type(column) is SymbolicSize for column in columns):
        operands = [n.values if type(n) is Extent else n for n in numbers]
        result = Extent(columns[0].recorder.record(function, operands))
    else:
        rows = (n.values if type(n) is Extent else repeat(n) for n in numbers)
        result = Extent(map(function, *rows))
    times_batch_size = function is operator.mul and BatchSize in map(type, numbers)
    is_count = times_batch_size and isinstance(result, int)
    if is_count or any(type(n) is Extent and n.counts_batch for n in numbers):
        result.formula = function, numbers
    return result


def _binary(function: Callable[..., Any], reflected: bool = False) -> Callable[[Extent, Any], Any]:
    def method(self: Extent, other: Any) -> Any:
        if not isinstance(other, Extent | numbers.Real):
            return NotImplemented
        return each(function, other, self) if reflected else each(function, self, other)

    return method


def _add_operators() -> None:
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"):
        function = getattr(operator, f"__{name}__")
        setattr(Extent, f"__{name}__", _binary(function))
        setattr(Extent, f"__r{name}__", _binary(function, reflected=True))
    for name in ("ne", "lt", "le", "gt", "ge"):
        setattr(Extent, f"__{name}__", _binary(getattr(operator, name)))
    for unary in (operator.neg, abs, round, math.ceil, math.floor, math.trunc):
        setattr(Extent, f"__{unary.__name__}__", lambda self, f=unary: self.map(f))


_add_operators()


class BatchSize(int):
    """An int that tells `zeros(B, L)` and `expand(B, -1)` which of their dims is the batch."""

    order: tuple[int, ...] = ()  # as in `Part`, if it was read from a batch that is sorted


class Shape(tuple[Any, ...]):
    """Stands in for torch.Size, which holds only ints."""

    __class__ = torch.Size  # type: ignore[assignment]

    def numel(self) -> Any:
        # An Extent goes first, since B times a plain int is a plain int, which hides the B.
        return math.prod(sorted(self, key=lambda size: type(size) is not Extent))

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
    """Whether a comparison of sizes holds for every sample."""
    if type(condition) is not Extent:
        return bool(condition)
    values = condition.values
    return values.is_always(True) if type(values) is SymbolicSize else all(values)


def require_large_enough(fits: Any, size: Any, dim: int) -> None:
    """Refuse the first sample for which `fits` is false. `size` is that of `dim`."""
    if for_all(fits):
        return
    sample = fits.examples.index(False) if type(fits) is Extent else 0
    own = size.examples[sample] if type(size) is Extent else size
    raise SampleTooSmall(
        f"has nothing left of sample {sample}, whose size in dim {dim} is down to {own} here. That "
        "sample is too small for this model, alone too"
    )


def varies(size: Any) -> bool:
    """Whether the size differs between the samples of this batch."""
    return type(size) is Extent and not size.uniform


def substitute(value: Any, kinds: Any, function: Callable[[Any], Any]) -> Any:
    """The arguments of a torch call, with `function` applied to each instance of `kinds`.

    Unlike a batch, they hold slices and no records, so this and `find` don't use `_core.nested`.
    """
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
        kind = type(value)
        if kind in _SCALARS:
            continue
        if issubclass(kind, kinds):
            found.append(value)
        elif issubclass(kind, (tuple, list, dict)):
            found += find(value.values() if isinstance(value, dict) else value, kinds)
        elif kind is slice:
            found += find((value.start, value.stop, value.step), kinds)
    return found

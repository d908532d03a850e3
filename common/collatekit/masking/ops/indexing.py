"""Slices and other choices of positions."""

from typing import Any

from torch import Tensor

from ..extent import Extent, find
from ..ragged import (
    Extents,
    as_false_view,
    dims_of,
    each_alone,
    extents_of,
    shares_memory,
    track,
    without,
)
from ..table import Func, UnsupportedOperation, handles
from .pointwise import pointwise


@handles("__getitem__")
def getitem(func: Func, input: Tensor, index: Any) -> Tensor:
    entries = _one_per_dim(input, index)
    extents: Extents = {}
    plain, alone, cuts, source, target = [], False, False, 0, 0
    for entry in entries:
        extent = extents_of(input).get(source) if entry is not None else None
        if isinstance(entry, slice) and (extent is not None or find(entry, Extent)):
            start, step = entry.start or 0, entry.step or 1
            # A slice that starts from the end, or somewhere else in each sample, has to shift them.
            if extent is None or find((start, step), Extent) or start < 0:
                alone, extents[target] = True, Extent([])
            else:
                stops = (
                    entry.stop.values
                    if isinstance(entry.stop, Extent)
                    else [entry.stop] * len(input)
                )
                pairs = zip(extent.values, stops, strict=True)
                extents[target] = Extent(len(range(size)[start:stop:step]) for size, stop in pairs)
                cuts |= entry.stop is not None
                entry = slice(start, start + max(extents[target].values) * step, step)
        elif extent is not None or isinstance(entry, Extent):
            alone = True
        plain.append(entry)
        source += entry is not None
        target += not isinstance(entry, int | Extent)
    if alone:
        return as_false_view(
            input, each_alone(func, [input, entries], {}, extents, batched=[input])
        )
    result = track(input[tuple(plain)], extents)
    # What is cut off a short sample lies in the result's padding.
    return as_false_view(input, result) if cuts else result


def _one_per_dim(x: Tensor, index: Any) -> tuple[Any, ...]:
    entries = list(index) if isinstance(index, tuple) else [index]
    used = sum(entry is not None and entry is not ... for entry in entries)
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    entries[at : at + 1] = [slice(None)] * (x.dim() - used)

    first = entries[0]
    if not (
        isinstance(first, slice) and all(v is None for v in (first.start, first.stop, first.step))
    ):
        raise UnsupportedOperation("picks from the batch dim, or puts a dim in front of it")
    advanced = [e for e in entries if not (e is None or type(e) in (int, slice, Extent))]
    if advanced:
        choice = advanced[0]
        is_flat = choice.dim() == 1 if isinstance(choice, Tensor) else isinstance(choice, list)
        others = len(advanced) + sum(isinstance(entry, int | Extent) for entry in entries) - 1
        if others or not is_flat or (isinstance(choice, list) and set(map(type, choice)) != {int}):
            raise UnsupportedOperation("indexes with a mask, or with several lists of positions")
    return tuple(entries)


@handles("__setitem__")
def setitem(func: Func, input: Tensor, index: Any, value: Any) -> None:
    part = getitem(Tensor.__getitem__, input, index)
    if (
        not extents_of(input)
        or not shares_memory(part, input)
        or getattr(input, "false_view", None)
    ):
        raise UnsupportedOperation("writes to positions that aren't one block in every sample")
    pointwise(Tensor.copy_ if isinstance(value, Tensor) else Tensor.fill_, part, value)


@handles("narrow")
def narrow(func: Func, input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    [dim] = dims_of(input, dim)
    if dim in extents_of(input) or find((start, length), Extent):
        dims = set(extents_of(input)) - (set() if isinstance(length, Extent) else {dim})
        return as_false_view(
            input, each_alone(func, [input, dim, start, length], {}, dims, [input])
        )
    return track(func(input, dim, start, length), extents_of(input))


@handles("index_select")
def index_select(func: Func, input: Tensor, dim: int, index: Tensor) -> Tensor:
    return track(func(input, dim, index), without(input, dim))


@handles("flip")
def flip(func: Func, input: Tensor, *arguments: Any, dims: Any = None) -> Tensor:
    dims = dims_of(input, dims or (arguments[0] if len(arguments) == 1 else arguments))
    return each_alone(func, [input, dims], {}, extents_of(input))


@handles("roll")
def roll(func: Func, input: Tensor, shifts: Any, dims: Any = 0) -> Tensor:
    return each_alone(func, [input, shifts, dims_of(input, dims)], {}, extents_of(input))

"""Operations that move, add, merge and join dims. The real sizes follow their dims."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..extent import Extent, find, padded_size
from ..ragged import (
    Extents,
    as_false_view,
    dims_of,
    each_alone,
    extents_of,
    shape_of,
    shares_memory,
    track,
    without,
)
from ..table import Func, UnsupportedOperation, handles, name_of
from .pointwise import broadcast_extents


def _sizes(arguments: Sequence[Any]) -> list[Any]:
    """Sizes or dims, given as f(1, 2) or as f((1, 2))."""
    return list(arguments[0] if isinstance(arguments[0], tuple | list) else arguments)


def _extents_in(sizes: Sequence[Any], batch: int) -> Extents:
    extents = {dim: size for dim, size in enumerate(sizes) if isinstance(size, Extent)}
    if extents and (0 in extents or any(len(e.values) != batch for e in extents.values())):
        raise UnsupportedOperation(
            "gives each sample's size to a tensor with no batch dim in front"
        )
    return extents


def _with_batch_dim(sizes: list[Any]) -> list[Any]:
    """[1, C, H, W] is meant for every sample, and each needs it in a size of its own."""
    extents = find(sizes, Extent)
    if extents and type(sizes[0]) is int and sizes[0] == 1:
        return [len(extents[0].values), *sizes[1:]]
    return sizes


@handles("permute transpose swapaxes swapdims movedim moveaxis mT")
def permute(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # Each dim's size is its own number, so the result's shape tells where the dims went.
    order = func(torch.empty(tuple(range(input.dim())), device="meta"), *args, **kwargs).shape
    if order[0] != 0:
        raise UnsupportedOperation("moves the batch dim")
    extents = {order.index(dim): extent for dim, extent in extents_of(input).items()}
    return track(func(input, *args, **kwargs), extents)


@handles("unsqueeze")
def unsqueeze(func: Func, input: Tensor, dim: int) -> Tensor:
    result = func(input, dim)
    [dim] = dims_of(result, dim)
    return track(result, {d + (d >= dim): extent for d, extent in extents_of(input).items()})


@handles("squeeze")
def squeeze(func: Func, input: Tensor, dim: Any = None) -> Tensor:
    dims = range(1, input.dim()) if dim is None else dims_of(input, dim)
    shape = shape_of(input)
    return reshape(
        Tensor.view, input, [n for d, n in enumerate(shape) if not (d in dims and n == 1)]
    )


@handles("flatten")
def flatten(func: Func, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape, (start, end) = shape_of(input), dims_of(input, (start_dim, end_dim))
    merged = shape[start : end + 1].numel()
    return reshape(Tensor.view, input, [*shape[:start], merged, *shape[end + 1 :]])


@handles("unflatten")
def unflatten(func: Func, input: Tensor, dim: int, sizes: Sequence[Any]) -> Tensor:
    shape, [dim] = shape_of(input), dims_of(input, dim)
    return reshape(Tensor.view, input, [*shape[:dim], *sizes, *shape[dim + 1 :]])


@handles("view_as reshape_as")
def reshape_as(func: Func, input: Tensor, other: Tensor) -> Tensor:
    return reshape(Tensor.view, input, shape_of(other))


@handles("view reshape")
def reshape(func: Func, input: Tensor, *arguments: Any, shape: Any = None) -> Tensor:
    first, *sizes = _sizes(arguments or [shape])
    if isinstance(first, torch.dtype):
        raise UnsupportedOperation("reinterprets the bytes")
    total = shape_of(input)[1:].numel()
    known = math.prod(size for size in sizes if isinstance(size, Extent) or size != -1)
    for index, size in enumerate(sizes):
        if not isinstance(size, Extent) and size == -1:
            inferred = total // known
            explained = isinstance(known, Extent) and inferred.uniform
            sizes[index] = inferred.single() if explained else inferred
    fits = total == math.prod(sizes)
    if isinstance(first, Extent) or first not in (-1, len(input)) or not _for_all(fits):
        raise UnsupportedOperation(
            f"of {list(shape_of(input))} to {[first, *sizes]} doesn't keep each sample in its row"
        )

    extents = _extents_in([first, *sizes], len(input))
    padded = [len(input), *map(padded_size, sizes)]
    if _landmarks(extents_of(input), input.shape) == _landmarks(extents, padded):
        result = track(input.reshape(padded), extents)
        return result if shares_memory(result, input) else as_false_view(input, result)
    # Padded dims are merged or split, which would put padding between real positions.
    result = each_alone(Tensor.reshape, [input, [1, *sizes]], {}, extents, batched=[input])
    return as_false_view(input, result)


def _for_all(condition: Any) -> bool:
    return all(condition.values) if isinstance(condition, Extent) else condition


def _landmarks(extents: Extents, shape: Sequence[int]) -> list[Any]:
    """Each dim with padding in it: its real sizes, and the number of positions before it."""
    return [(e.values, math.prod(shape[:d])) for d, e in sorted(extents.items()) if not e.uniform]


@handles("expand broadcast_to")
def expand(func: Func, input: Tensor, *arguments: Any) -> Tensor:
    sizes, shape = _sizes(arguments), shape_of(input)
    if len(sizes) != input.dim() and extents_of(input):
        raise UnsupportedOperation("puts a dim in front of the batch dim")
    for dim in range(-input.dim(), 0):
        if not isinstance(sizes[dim], Extent) and sizes[dim] == -1:
            sizes[dim] = shape[dim]
        elif input.shape[dim] != 1 and not _for_all(sizes[dim] == shape[dim]):
            raise UnsupportedOperation(f"of {list(shape)} to {sizes} doesn't fit every sample")
    sizes = _with_batch_dim(sizes)
    extents = _extents_in(sizes, padded_size(sizes[0]))
    return track(input.expand([padded_size(size) for size in sizes]), extents)


@handles("expand_as")
def expand_as(func: Func, input: Tensor, other: Tensor) -> Tensor:
    return expand(func, input, shape_of(other))


@handles("zeros ones empty full rand randn new_zeros new_ones new_empty new_full")
def create(func: Func, *args: Any, **kwargs: Any) -> Tensor:
    owner, arguments = (args[:1], args[1:]) if name_of(func).startswith("new_") else ((), args)
    arguments = arguments or (kwargs.pop("size"),)
    sizes, rest = _sizes(arguments), arguments[1:] if isinstance(arguments[0], tuple | list) else ()
    sizes = _with_batch_dim(sizes)
    extents = _extents_in(sizes, padded_size(sizes[0]) if sizes else 0)
    result = func(*owner, [padded_size(size) for size in sizes], *rest, **kwargs)
    return track(result.zero_() if extents and "empty" in name_of(func) else result, extents)


@handles("cat concat concatenate")
def cat(func: Func, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None) -> Tensor:
    [dim] = dims_of(tensors[0], dim if axis is None else axis)
    if any(dim in extents_of(tensor) for tensor in tensors):
        dims = {d for tensor in tensors for d in extents_of(tensor)}
        return each_alone(torch.cat, [tensors, dim], {}, dims, batched=tensors)
    return track(torch.cat(list(tensors), dim), _shared_extents(tensors))


@handles("stack")
def stack(func: Func, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    result = func(tensors, dim)
    [dim] = dims_of(result, dim)
    return track(result, {d + (d >= dim): e for d, e in _shared_extents(tensors).items()})


def _shared_extents(tensors: Sequence[Tensor]) -> Extents:
    extents = broadcast_extents(tensors)
    if any(not e.uniform and d not in extents_of(t) for t in tensors for d, e in extents.items()):
        raise UnsupportedOperation("joins a padded tensor and one of a fixed size")
    return extents


@handles("split chunk tensor_split")
def split(func: Func, input: Tensor, sections: Any = None, dim: int = 0, **kwargs: Any) -> Any:
    [sections] = kwargs.values() if sections is None else [sections]  # its name varies
    return track(func(input, sections, dim), without(input, dim))


@handles("unbind")
def unbind(func: Func, input: Tensor, dim: int = 0) -> Any:
    extents = without(input, dim)
    return track(func(input, dim), {d - (d > dim % input.dim()): e for d, e in extents.items()})


@handles("repeat")
def repeat(func: Func, input: Tensor, *arguments: Any) -> Tensor:
    counts = _sizes(arguments)
    if len(counts) != input.dim() or counts[0] != 1:
        raise UnsupportedOperation("repeats the batch dim")
    dims = {*extents_of(input), *_extents_in(counts, len(input))}
    return each_alone(func, [input, counts], {}, dims, batched=[input])

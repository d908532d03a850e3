"""Operations that move, add, merge and split dims. The parts of each axis follow their dims."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..axes import Part, axis_of, has_batch, is_ragged
from ..dispatch import apply
from ..forward_pass import current_pass
from ..reshaping import reshaped
from ..samples import join, own_size, sample_count, split_samples
from ..table import Func, UnsupportedOperation, rule
from ..tensor import axes_of, dims_of, shape_of, with_axes
from ..views import as_view_of


def listed(arguments: Sequence[Any]) -> list[Any]:
    """Sizes or dims, given as f(1, 2) or as f((1, 2))."""
    return list(arguments[0] if isinstance(arguments[0], tuple | list) else arguments)


def listed_sizes(arguments: Sequence[Any]) -> list[Any]:
    """`listed`, with the sizes tracked again that a cache has handed back as plain ints."""
    cached = current_pass().cached_sizes
    return [cached.get(size, size) if type(size) is int else size for size in listed(arguments)]


@rule("permute transpose swapaxes swapdims movedim moveaxis mT T t")
@rule("transpose_ swapaxes_ swapdims_ t_")
def permute(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # Each dim's size is its own number, so the result's shape tells where the dims went.
    order = func(torch.empty(tuple(range(input.dim())), device="cpu"), *args, **kwargs).shape
    return with_axes(func(input, *args, **kwargs), [axes_of(input)[dim] for dim in order])


@rule("unsqueeze unsqueeze_")
def unsqueeze(func: Func, input: Tensor, dim: int) -> Tensor:
    result, axes = func(input, dim), list(axes_of(input))
    axes.insert(dim % result.dim(), ())
    return with_axes(result, axes)


@rule("squeeze squeeze_")
def squeeze(func: Func, input: Tensor, dim: Any = None) -> Tensor:
    axes, shape = axes_of(input), shape_of(input)
    if dim is None:
        keeps_batch = is_ragged(*axes)  # without it, the padding couldn't be followed
        dim = [d for d, axis in enumerate(axes) if not (keeps_batch and has_batch(axis))]
    gone = [d for d in dims_of(input, dim) if shape[d] == 1]
    return with_axes(func(input, gone), [axis for d, axis in enumerate(axes) if d not in gone])


@rule("view_as_real view_as_complex")
def complex_pairs(func: Func, input: Tensor) -> Tensor:
    result = func(input)
    return with_axes(result, [*axes_of(input), ()][: result.dim()])


@rule("flatten ravel")
def flatten(func: Func, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    if input.dim() == 0:
        raise UnsupportedOperation("has no dims to merge")
    shape = shape_of(input)
    start, end = start_dim % input.dim(), end_dim % input.dim() + 1
    return reshape(Tensor.reshape, input, [*shape[:start], shape[start:end].numel(), *shape[end:]])


@rule("unflatten")
def unflatten(func: Func, input: Tensor, dim: int, sizes: Sequence[Any]) -> Tensor:
    shape, dim = shape_of(input), dim % input.dim()
    return reshape(Tensor.reshape, input, [*shape[:dim], *sizes, *shape[dim + 1 :]])


@rule("view_as reshape_as", several=True)
def reshape_as(func: Func, input: Tensor, other: Tensor) -> Tensor:
    return apply(Tensor.reshape, input, shape_of(other))


@rule("view reshape")
def reshape(func: Func, input: Tensor, *arguments: Any, shape: Any = None) -> Tensor:
    sizes, before = listed_sizes(arguments or [shape]), axes_of(input)
    if sizes and isinstance(sizes[0], torch.dtype):
        raise UnsupportedOperation("reinterprets the bytes")
    wanted = tuple(axis_of(size) or (Part(int(size)),) for size in sizes)  # an Extent is no key
    axes, widths, is_direct = reshaped(before, tuple(input.shape), wanted)
    if is_direct:
        return with_axes(input.reshape(widths), axes)
    # A ragged dim is split, so each sample's rows begin somewhere else.
    rows = []
    for sample, row in enumerate(split_samples(input, sample_count([input]))):
        own = [own_size(a, sample) if a else n for a, n in zip(axes, widths, strict=True)]
        rows.append(row.reshape(own))
    return as_view_of(input, join(rows, axes))

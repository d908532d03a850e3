"""Tensors that get their shape from sizes. With no batch dim, the samples share one."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..axes import Axis, Part, axis_of, has_batch, padded_width, width_of
from ..broadcasting import as_padding_mask
from ..dispatch import apply
from ..extent import BatchSize, Extent, find, for_all, substitute, varies
from ..forward_pass import current_pass
from ..table import Func, UnsupportedOperation, name_of, rule
from ..tensor import axes_of, shape_of, with_axes, with_safe_padding
from .layout import listed, listed_sizes, reshape


def _axis(size: Any) -> Axis:
    """The state of an RNN on `x.view(B * L, W, D)` has rows that are laid out as those of x."""
    return getattr(size, "origin", ()) or axis_of(size)


def _width(size: Any) -> int:
    return padded_width(_axis(size)) if type(size) is Extent else size


def _with_batch(axes: list[Axis], widths: Sequence[int]) -> list[Axis]:
    """`len(x)` is a bare int. After it, a first dim as long as the batch is taken for the batch."""
    counts = {len(part.sizes) for axis in axes for part in axis if part.sizes}
    fits = counts and not has_batch(*axes) and not axes[0] and counts == {widths[0]}
    if fits and current_pass().may_know_batch_size:
        return [(Part(widths[0], is_batch=True),), *axes[1:]]
    if sum(map(has_batch, axes)) > 1:
        raise UnsupportedOperation("would have the batch in two dims")
    return axes


@rule("zeros ones empty full rand randn new_zeros new_ones new_empty new_full", several=True)
def create(func: Func, *args: Any, **kwargs: Any) -> Tensor:
    owner: tuple[Any, ...] = ()  # the x of x.new_zeros()
    if name_of(func).startswith("new_"):
        owner, args = args[:1], args[1:]
    args = args or (kwargs.pop("size"),)
    sizes = listed(args)
    rest = args[1:] if isinstance(args[0], tuple | list) else ()
    widths = [_width(size) for size in sizes]
    axes = _with_batch([_axis(size) for size in sizes], widths)
    numbers = find((rest, kwargs), Extent)  # as in full([B], L)
    rest, kwargs = substitute((rest, kwargs), Extent, width_of)
    result = with_axes(func(*owner, widths, *rest, **kwargs), axes)
    if numbers:
        return apply(torch.add, result.zero_(), numbers[0]).to(result.dtype)
    if "empty" in name_of(func):
        result.zero_()
    return with_safe_padding(result, 0) if "full" in name_of(func) else result


@rule("new", several=True)
def new(func: Func, input: Tensor, *arguments: Any) -> Tensor:
    """The old form of `new_empty`. Given a list, it is `new_tensor`."""
    if not arguments or not all(isinstance(size, int | torch.Size) for size in arguments):
        raise UnsupportedOperation("is given values, and not sizes")
    return create(Tensor.new_empty, input, *arguments)


@rule("new_tensor", several=True)
def new_tensor(func: Func, input: Tensor, data: Any, **options: Any) -> Tensor:
    options = {"dtype": input.dtype, "device": input.device} | options
    return apply(torch.tensor, data, **options)


@rule(torch.tensor)
def copy_of(func: Func, data: Any, **options: Any) -> Tensor:
    if not isinstance(data, Tensor):
        raise UnsupportedOperation("has no handler for a list of sizes")
    return with_axes(func(data, **options), axes_of(data))


@rule("arange")
def arange(func: Func, *numbers: Any, **options: Any) -> Tensor:
    numbers = numbers or (options.pop("end"),)
    if len(numbers) == 1:
        numbers = (0, *numbers)
    start, end, step = (*numbers, 1)[:3]
    if type(end) is not Extent or "step" in options or not for_all(step > 0):
        raise UnsupportedOperation("counts from a size, or downwards")
    start, step = substitute((start, step), Extent, Extent.single)
    sizes = end.map(lambda stop: max(math.ceil((stop - start) / step), 0))
    return with_axes(func(start, width_of(end), step, **options), [axis_of(sizes)])


@rule("expand broadcast_to")
def expand(func: Func, input: Tensor, *arguments: Any, size: Any = None) -> Tensor:
    sizes = listed_sizes(arguments or [size])
    added = len(sizes) - input.dim()
    if _meets_padded_dim(input, sizes[added:]):  # as in mask[..., None].expand(x.size())
        input = as_padding_mask(input, [_axis(size) for size in sizes[added:]])
    shape = [1] * added + [*shape_of(input)]
    axes = [()] * added + [*axes_of(input)]
    for dim, (old, new) in enumerate(zip(shape, sizes, strict=True)):
        if type(new) is int and new == -1:
            sizes[dim] = old
        elif for_all(old == new):
            axes[dim] = axes[dim] or _axis(new)
        elif for_all(old == 1):
            axes[dim] = _axis(new)
        else:
            raise UnsupportedOperation(f"of {shape} to {sizes} doesn't fit every sample")
    physical = [1] * added + [*input.shape]
    widths = [n if n != 1 else _width(size) for n, size in zip(physical, sizes, strict=True)]
    return with_axes(input.expand(widths), _with_batch(axes, widths))


def _meets_padded_dim(x: Tensor, sizes: Sequence[Any]) -> bool:
    """Whether a plain dim that can't be broadcast is to get a size that varies."""
    dims = zip(axes_of(x), x.shape, sizes, strict=False)
    return any(varies(size) and not axis and width != 1 for axis, width, size in dims)


@rule("expand_as", several=True)
def expand_as(func: Func, input: Tensor, other: Tensor) -> Tensor:
    return apply(Tensor.expand, input, shape_of(other))


def _repeated(x: Tensor, counts: dict[int, Any], outer: bool) -> Tensor:
    """A new dim of `counts[dim]` beside each `dim`, which is then merged with it."""
    for dim, count in counts.items():
        shape = [*shape_of(x)]
        new_dim = dim if outer else dim + 1
        wide = apply(Tensor.unsqueeze, x, new_dim)
        sizes = [count if d == new_dim else -1 for d in range(wide.dim())]
        wide = expand(Tensor.expand, wide, sizes)
        if type(count) is BatchSize and shape[dim] == 1:
            shape[dim] = count  # since 1 * B is a plain int
        else:
            shape[dim] = shape[dim] * count
        x = reshape(Tensor.reshape, wide, shape)
    return with_axes(x.clone(memory_format=torch.contiguous_format), axes_of(x))


@rule("repeat tile")
def repeat(func: Func, input: Tensor, *arguments: Any) -> Tensor:
    counts = listed(arguments)
    counts = [1] * (input.dim() - len(counts)) + counts
    while input.dim() < len(counts):
        input = apply(Tensor.unsqueeze, input, 0)
    changed = {dim: n for dim, n in enumerate(counts) if type(n) is not int or n != 1}
    return _repeated(input, changed, outer=True)


@rule("repeat_interleave")
def repeat_interleave(func: Func, input: Tensor, repeats: Any, dim: int) -> Tensor:
    if isinstance(repeats, Tensor):
        raise UnsupportedOperation("repeats each position its own number of times")
    return _repeated(input, {dim % input.dim(): repeats}, outer=False)

"""Convolutions and pooling. At an image's edge, a window must see what it would see alone."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..._core.devices import send
from ..axes import Axes, axis_of, has_batch, is_padded, per_sample, positions, replaced
from ..extent import Extent, each, for_all, require_large_enough, substitute
from ..symbolic_sizes import is_tracing, widest_float
from ..table import Func, UnsupportedOperation, name_of, rule
from ..tensor import axes_of, clear_padding, dims_of, filled, in_order, shape_of, with_axes, zeroed
from ..views import note_cut
from .layout import flatten, permute
from .reductions import reduction, require_not_empty


@rule("conv1d conv2d conv3d")
def convolution(
    func: Func,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    x, dims = _with_channels(func, input)
    if padding == "same":
        axes, reaches_out = _slide(x, lambda size: size, dims), True
    else:
        pads = 0 if padding == "valid" else padding
        axes = _slide(x, _output_size, dims, weight.shape[2:], stride, pads, dilation, False)
        reaches_out = _any(pads)
    # Without padding of its own, a window that starts on a real output ends on a real pixel.
    settings = _as_numbers(stride, padding, dilation, groups)
    if reaches_out:
        return with_axes(func(zeroed(x), weight, bias, *settings), replaced(axes, [1]))
    return clear_padding(func(x, weight, bias, *settings), replaced(axes, [1]))


@rule("conv_transpose1d conv_transpose2d conv_transpose3d")
def transposed_convolution(
    func: Func,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    def output_size(size: int, kernel: int, step: int, pad: int, gap: int, extra: int) -> int:
        return (size - 1) * step - 2 * pad + gap * (kernel - 1) + extra + 1

    extra = [int(amount) for amount in _per_dim(output_padding, weight.dim() - 2)]
    x, dims = _with_channels(func, input)
    axes = _slide(x, output_size, dims, weight.shape[2:], stride, padding, dilation, extra)
    result = func(zeroed(x), weight, bias, stride, padding, extra, groups, dilation)
    return with_axes(result, replaced(axes, [1]))


@rule("max_pool1d max_pool2d max_pool3d")
def max_pool(
    func: Func,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    x, dims = _spatial(func, input)
    whole = _pooled_whole(x, dims, kernel_size, stride, padding)
    if whole and set(_per_dim(dilation, 1)) == {1}:
        return global_max(x, whole)
    settings = _as_numbers(kernel_size, stride or kernel_size, padding, dilation, ceil_mode)
    axes = _slide(x, _output_size, dims, *settings)
    if not (ceil_mode or _any(padding)):
        return with_axes(func(x, *settings), axes)
    # Compiled, the backward pass fails on a window that holds only -inf.
    lowest = torch.finfo(x.dtype).min if is_tracing() else -torch.inf
    pooled = with_axes(func(filled(x, lowest, dims), *settings), axes)
    return filled(pooled, 1, dims)  # no -inf may stay behind


def global_max(x: Tensor, dims: list[int]) -> Tensor:
    """The largest value in `dims`, which stay with a size of 1.

    As in pooling, the first of equal values gets the whole gradient. `amax` would share it out.
    """
    require_not_empty(x, dims)
    last = list(range(x.dim() - len(dims), x.dim()))
    moved = permute(torch.movedim, x, dims, last)
    flat = filled(flatten(torch.flatten, moved, last[0]), -torch.inf, [-1])
    largest = flat.max(-1).values
    shape = [1 if dim in dims else size for dim, size in enumerate(x.shape)]
    return with_axes(largest.reshape(shape), replaced(axes_of(x), dims))


@rule("avg_pool1d avg_pool2d avg_pool3d")
def average_pool(
    func: Func,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    input, dims = _spatial(func, input)
    whole = _pooled_whole(input, dims, kernel_size, stride, padding)
    if whole and divisor_override is None:
        return reduction(torch.mean, input, whole, keepdim=True)
    settings = _as_numbers(kernel_size, stride or kernel_size, padding)
    axes = _slide(input, _output_size, dims, *settings, 1, ceil_mode)
    x = zeroed(input, dims) if ceil_mode or _any(padding) else input
    if divisor_override is not None:
        return with_axes(func(x, *settings, ceil_mode, count_include_pad, divisor_override), axes)
    pooled = func(x, *settings, ceil_mode, count_include_pad)
    if x is input or (count_include_pad and not ceil_mode):
        return with_axes(pooled, axes)

    # A window at an image's edge counts fewer positions alone than it does in the batch.
    for index, dim in enumerate(dims):
        if not is_padded(axes_of(input)[dim]):
            continue
        kernel, step, pad = (_per_dim(setting, len(dims))[index] for setting in settings)
        start = positions(axes, dim) * step - pad
        margin = pad if count_include_pad else 0
        padded = _window_sizes(start, kernel, margin, x.shape[dim])
        real = _window_sizes(start, kernel, margin, per_sample(shape_of(input)[dim], axes))
        pooled = pooled * send(padded.to(widest_float()) / real, x.device, pooled.dtype)
    return with_axes(pooled, axes)


def _window_sizes(start: Tensor, kernel: int, margin: int, size: Any) -> Tensor:
    """How many positions each window counts, if it may reach `margin` beyond a dim of `size`."""
    return ((start + kernel).clamp(max=size + margin) - start.clamp(min=-margin)).clamp(min=1)


@rule(Tensor.unfold)
def unfold(func: Func, input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    x = in_order(input, [dimension])
    axes = _slide(x, _output_size, dims_of(x, dimension), size, step, 0, 1, False)
    note_cut(x)
    return with_axes(func(x, dimension, size, step), [*axes, ()])


def _output_size(size: int, kernel: int, step: int, pad: int, gap: int, ceil_mode: bool) -> int:
    """Torch's formula for the number of windows. `gap` is the dilation."""
    room = size + 2 * pad - gap * (kernel - 1) - 1
    if not ceil_mode:
        return room // step + 1
    count = (room + step - 1) // step + 1
    starts_in_padding = (count - 1) * step >= size + pad
    return count - 1 if starts_in_padding else count


def _spatial(func: Func, x: Tensor) -> tuple[Tensor, list[int]]:
    """`x`, and the dims that the window slides along."""
    count = int(name_of(func)[-2])  # the 2 in conv2d
    dims = dims_of(x, range(-count, 0))
    return in_order(x, dims), dims


def _with_channels(func: Func, input: Tensor) -> tuple[Tensor, list[int]]:
    x, dims = _spatial(func, input)
    if dims[0] != 2 or has_batch(axes_of(x)[1]):
        raise UnsupportedOperation(f"needs {len(dims) + 2} dims, with the batch in the first")
    if is_padded(axes_of(x)[1]):
        raise UnsupportedOperation(
            "takes dim 1 for the channels, and that dim is padded. If the channels come last, "
            "collate with Pad(dims=(1, 2), permute=(2, 0, 1))"
        )
    return x, dims


def _slide(x: Tensor, output_size: Callable[..., int], dims: list[int], *settings: Any) -> Axes:
    """The axes after `output_size(size, *settings)` in each of `dims`."""
    settings = tuple([tuple(s) if type(s) is list else s for s in settings])
    return _slid(axes_of(x), tuple(dims), output_size, settings)


@lru_cache(maxsize=256)  # most layers repeat an earlier one's arithmetic
def _slid(before: Axes, dims: Any, output_size: Callable[..., int], settings: Any) -> Axes:
    axes = list(before)
    for index, dim in enumerate(dims):
        if not before[dim]:
            continue
        own = [int(_per_dim(setting, len(dims))[index]) for setting in settings]
        size = before[dim][0].size
        after = each(output_size, size, *own)
        require_large_enough(after > 0, size, dim)
        axes[dim] = axis_of(after)
    return tuple(axes)


def _pooled_whole(x: Tensor, dims: list[int], kernel: Any, stride: Any, padding: Any) -> list[int]:
    """The dims that one window covers, as in `avg_pool2d(x, x.shape[2:])`.

    It is empty unless the window leaves the other dims as they are.
    """
    kernels, strides = _per_dim(kernel, len(dims)), _per_dim(stride or kernel, len(dims))
    if Extent not in map(type, kernels) or _any(padding):
        return []
    whole = []
    for dim, size, step in zip(dims, kernels, strides, strict=True):
        if for_all(size == shape_of(x)[dim]):
            whole.append(dim)
        elif not (for_all(size == 1) and for_all(step == 1)):
            return []
    return whole


def _per_dim(setting: Any, count: int) -> list[Any]:
    values = list(setting) if isinstance(setting, tuple | list) else [setting]
    return values * count if len(values) == 1 else values


def _as_numbers(*settings: Any) -> Any:
    """A window has one size for all samples, even if the model took it from a shape."""
    return substitute(settings, Extent, Extent.single)


def _any(padding: Any) -> bool:
    return any(_per_dim(padding, 1))

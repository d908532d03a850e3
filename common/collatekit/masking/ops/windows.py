"""Convolutions and pooling. At an image's edge, a window must see what it would see alone."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..extent import Extent
from ..ragged import Extents, extents_of, filled, track, without
from ..table import HANDLERS, Func, UnsupportedOperation, handles, name_of


@handles("conv1d conv2d conv3d")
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
    _require_shared(weight, bias)
    if padding == "same":
        extents, reaches_out = _slide(func, input, lambda size: size), True
    else:
        pads = 0 if padding == "valid" else padding
        extents = _slide(func, input, _output_size, weight.shape[2:], stride, pads, dilation, False)
        reaches_out = _any(pads)
    # Without padding of its own, a window that starts on a real output ends on a real pixel.
    x = filled(input, 0) if reaches_out else input
    return track(func(x, weight, bias, stride, padding, dilation, groups), extents)


@handles("conv_transpose1d conv_transpose2d conv_transpose3d")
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

    _require_shared(weight, bias)
    extra = [int(amount) for amount in _per_dim(output_padding, weight.dim() - 2)]
    extents = _slide(func, input, output_size, weight.shape[2:], stride, padding, dilation, extra)
    x = filled(input, 0)
    return track(func(x, weight, bias, stride, padding, extra, groups, dilation), extents)


@handles("max_pool1d max_pool2d max_pool3d")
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
    if _is_global(input, kernel_size, padding):
        return _global(torch.amax, input)
    settings = kernel_size, stride or kernel_size, padding, dilation, ceil_mode
    extents = _slide(func, input, _output_size, *settings)
    if not (ceil_mode or _any(padding)):
        return track(func(input, *settings), extents)
    pooled = track(func(filled(input, -torch.inf), *settings), extents)
    return track(filled(pooled, 1), extents)  # no -inf may stay behind


@handles("avg_pool1d avg_pool2d avg_pool3d")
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
    if divisor_override is None and _is_global(input, kernel_size, padding):
        return _global(torch.mean, input)
    settings = kernel_size, stride or kernel_size, padding
    extents = _slide(func, input, _output_size, *settings, 1, ceil_mode)
    x = filled(input, 0) if ceil_mode or _any(padding) else input
    if divisor_override is not None:
        return track(func(x, *settings, ceil_mode, count_include_pad, divisor_override), extents)
    pooled = func(x, *settings, ceil_mode, count_include_pad)
    if x is input or (count_include_pad and not ceil_mode):
        return track(pooled, extents)

    # A window at an image's edge counts fewer positions alone than it does in the batch.
    for dim in extents:
        kernel, step, pad = (_per_dim(setting, x.dim() - 2)[dim - 2] for setting in settings)
        sizes = torch.tensor([x.shape[dim], *extents_of(input)[dim].values], device="cpu")[:, None]
        start = torch.arange(pooled.shape[dim], device="cpu") * step - pad
        stop = (start + kernel).minimum(sizes + pad * count_include_pad)
        counts = (stop - (start if count_include_pad else start.clamp(min=0))).clamp(min=1).double()
        shape = [len(x) if d == 0 else -1 if d == dim else 1 for d in range(x.dim())]
        pooled = pooled * (counts[0] / counts[1:]).view(shape).to(pooled.dtype).to(x.device)
    return track(pooled, extents)


def _output_size(size: int, kernel: int, step: int, pad: int, gap: int, ceil_mode: bool) -> int:
    count = (size + 2 * pad - gap * (kernel - 1) - 1 + (step - 1) * ceil_mode) // step + 1
    return count - (ceil_mode and (count - 1) * step >= size + pad)  # no window starts in padding


def _slide(func: Func, x: Tensor, output_size: Callable[..., int], *settings: Any) -> Extents:
    """The extents after `output_size(size, *settings)` in each spatial dim."""
    spatial = int(name_of(func)[-2])  # the 2 in conv2d
    if x.dim() != spatial + 2:
        raise UnsupportedOperation(f"needs {spatial + 2} dims with the batch, and gets {x.dim()}")
    if 1 in extents_of(x) and not extents_of(x)[1].uniform:
        raise UnsupportedOperation(
            "takes dim 1 for the channels, and that dim is padded. If the channels come last, "
            "collate with Pad(dims=(1, 2), permute=(2, 0, 1))"
        )
    extents = tuple((dim, extent.values) for dim, extent in without(x, 1).items())
    settings = tuple(tuple(s) if isinstance(s, list) else s for s in settings)
    return _slid(extents, spatial, output_size, settings)


@lru_cache(maxsize=256)  # most layers repeat an earlier one's arithmetic
def _slid(
    sizes: tuple[Any, ...], spatial: int, output_size: Callable[..., int], settings: tuple[Any, ...]
) -> Extents:
    extents = {}
    for dim, values in sizes:
        own = [int(_per_dim(setting, spatial)[dim - 2]) for setting in settings]
        extents[dim] = Extent(output_size(size, *own) for size in values)
        if min(extents[dim].values) < 1:
            raise UnsupportedOperation(
                f"has nothing left of sample {values.index(min(values))}, whose size in dim {dim} "
                f"is down to {min(values)} here. That sample is too small for this net, alone too"
            )
    return extents


def _is_global(x: Tensor, kernel_size: Any, padding: Any) -> bool:
    """As in `avg_pool2d(x, x.shape[2:])`."""
    kernel, extents = _per_dim(kernel_size, x.dim() - 2), extents_of(x)
    return not _any(padding) and all(
        isinstance(size, Extent) and dim in extents and size.values == extents[dim].values
        for dim, size in enumerate(kernel, 2)
    )


def _global(reduction: Func, x: Tensor) -> Tensor:
    return HANDLERS[reduction](reduction, x, tuple(range(2, x.dim())), keepdim=True)


def _require_shared(*parameters: Tensor | None) -> None:
    if any(map(extents_of, parameters)):
        raise UnsupportedOperation("takes its kernel from a padded tensor")


def _per_dim(setting: Any, count: int) -> list[Any]:
    values = list(setting) if isinstance(setting, tuple | list) else [setting]
    return values * count if len(values) == 1 else values


def _any(padding: Any) -> bool:
    return any(_per_dim(padding, 1))

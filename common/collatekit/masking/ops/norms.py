"""Normalisation, with statistics from real positions only."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.devices import send
from ..axes import batch_total, is_padded, per_sample, real_mask
from ..symbolic_sizes import is_tracing
from ..table import Func, UnsupportedOperation, rule
from ..tensor import (
    axes_of,
    clear_padding,
    dims_of,
    real_places,
    require_fixed_dims,
    shape_of,
    with_axes,
)
from .along import along


@rule(F.batch_norm)
def batch_norm(
    func: Func,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    axes = require_fixed_dims(input, 1)
    settings = running_mean, running_var, weight, bias, training, momentum, eps
    if not (training and is_padded(*axes)):
        return clear_padding(func(input, *settings), axes)
    if is_tracing():  # a graph can't hold a list whose length changes
        return with_axes(_by_masked_sums(input, *settings[:4], momentum, eps), axes)
    # Torch's own BatchNorm on a list of the real pixels, so the running statistics are right too.
    pixels = input.movedim(1, -1)  # [B, H, W, C]
    real = real_places(input, [0, *range(2, input.dim())])
    flat = pixels.reshape(-1, pixels.shape[-1])
    normalised = func(flat.index_select(0, real), *settings)
    flat = normalised.new_zeros(flat.shape).index_copy_(0, real, normalised)
    result = flat.view(pixels.shape).movedim(-1, 1)
    # Back in the input's memory layout, and no view: an in-place ReLU on one slows autograd down.
    layout = torch.contiguous_format if input.is_contiguous() else torch.preserve_format
    return with_axes(result.clone(memory_format=layout), axes)


def _by_masked_sums(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float,
    eps: float,
) -> Tensor:
    """BatchNorm in training, in a form that the compiler fuses. Uncompiled, it is slower."""
    positions = shape_of(input).numel() // input.shape[1]
    positions.values.require(lambda count: count > 1)  # as torch does
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    real, dims = real_mask(axes_of(input), device=x.device), (0, *range(2, x.dim()))
    count = batch_total(positions).to(x.dtype)
    mean = x.where(real, 0).sum(dims, keepdim=True) / count
    centred = (x - mean).where(real, 0)
    variance = centred.square().sum(dims, keepdim=True) / count
    for running, current in [(running_mean, mean), (running_var, variance * count / (count - 1))]:
        if running is not None:
            running.lerp_(current.detach().flatten().to(running.dtype), momentum)
    return _affine(centred * (variance + eps).rsqrt(), weight, bias).to(input.dtype)


@rule(F.group_norm)
def group_norm(
    func: Func,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    axes, dims = require_fixed_dims(input, 1), dims_of(input, range(2, input.dim()))
    if not is_padded(*axes[2:]):
        return with_axes(F.group_norm(input, num_groups, weight, bias, eps), axes)
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    mask = real_mask(axes, dims, x.device, x.dtype).unsqueeze(1)
    grouped = x.unflatten(1, (num_groups, -1))  # [B, G, C / G, H, W]
    within = tuple(range(2, grouped.dim()))
    count = per_sample(shape_of(input)[1:].numel() // num_groups, [*axes, ()])
    count = send(count, x.device, x.dtype)
    centred = (grouped - (grouped * mask).sum(within, keepdim=True) / count) * mask
    variance = centred.square().sum(within, keepdim=True) / count
    result = (centred * (variance + eps).rsqrt()).flatten(1, 2)
    return with_axes(_affine(result, weight, bias).to(input.dtype), axes)


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    channel = [-1] + [1] * (x.dim() - 2)
    if weight is not None:
        x = x * weight.view(channel)
    if bias is not None:
        x = x + bias.view(channel)
    return x


@rule(F.instance_norm)
def instance_norm(
    func: Func,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return batch_norm(F.batch_norm, input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None:
        raise UnsupportedOperation("is in training with track_running_stats=True")
    return group_norm(F.group_norm, input, input.shape[1], weight, bias, eps)


@rule("layer_norm rms_norm")
def layer_norm(
    func: Func, input: Tensor, normalized_shape: Sequence[Any], *args: Any, **kwargs: Any
) -> Tensor:
    dims = range(-len(normalized_shape), 0)
    if any(axes_of(input)[dim] for dim in dims):
        return along(func, dims, (input, normalized_shape, *args), kwargs)
    result = func(input, [int(size) for size in normalized_shape], *args, **kwargs)
    return with_axes(result, axes_of(input))


@rule("prelu")
def prelu(func: Func, input: Tensor, weight: Tensor) -> Tensor:
    axes = require_fixed_dims(input, 1) if weight.numel() > 1 else axes_of(input)
    return clear_padding(func(input, weight), axes)

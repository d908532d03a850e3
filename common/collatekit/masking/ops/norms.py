"""Normalisation, with statistics from real positions only."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ragged import filled, mask_key, per_sample, real_mask, shape_of, track, without
from ..table import Func, UnsupportedOperation, handles


@handles(F.batch_norm)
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
    extents = without(input, 1)
    settings = running_mean, running_var, weight, bias, training, momentum, eps
    if not (training and (key := mask_key(input))[0]):
        return track(func(input, *settings), extents)
    # Torch's own BatchNorm on a list of the real pixels, so the running statistics are right too.
    pixels = input.movedim(1, -1)  # [B, H, W, C]
    real = _real_pixels(key, pixels.shape[:-1])
    flat = pixels.reshape(-1, pixels.shape[-1])
    normalised = func(flat.index_select(0, real), *settings)
    flat = normalised.new_zeros(flat.shape).index_copy_(0, real, normalised)
    result = flat.view(pixels.shape).movedim(-1, 1)
    # Back in the input's memory layout, and no view: an in-place ReLU on one slows autograd down.
    layout = torch.contiguous_format if input.is_contiguous() else torch.preserve_format
    return track(result.clone(memory_format=layout), extents)


@lru_cache(maxsize=32)
def _real_pixels(key: tuple[Any, ...], shape: Sequence[int]) -> Tensor:
    return real_mask(key, torch.bool)[:, 0].expand(*shape).flatten().nonzero()[:, 0]


@handles(F.group_norm)
def group_norm(
    func: Func,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    extents, key = without(input, 1), mask_key(input)
    if not key[0]:
        return track(F.group_norm(input, num_groups, weight, bias, eps), extents)
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    mask = real_mask(key, x.dtype).unsqueeze(1)
    grouped = x.unflatten(1, (num_groups, -1))  # [B, G, C / G, H, W]
    within = tuple(range(2, grouped.dim()))
    count = per_sample(shape_of(input)[1:].numel() // num_groups, grouped)
    centred = (grouped - (grouped * mask).sum(within, keepdim=True) / count) * mask
    variance = centred.square().sum(within, keepdim=True) / count
    result = (centred * (variance + eps).rsqrt()).flatten(1, 2)
    channel = [-1] + [1] * (x.dim() - 2)
    result = result if weight is None else result * weight.view(channel)
    result = result if bias is None else result + bias.view(channel)
    return track(result.to(input.dtype), extents)


@handles(F.instance_norm)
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


@handles("layer_norm rms_norm")
def layer_norm(
    func: Func, input: Tensor, normalized_shape: Sequence[Any], *args: Any, **kwargs: Any
) -> Tensor:
    extents = without(input, range(-len(normalized_shape), 0))
    shape = [int(size) for size in normalized_shape]
    return track(func(input, shape, *args, **kwargs), extents)


@handles("local_response_norm prelu")
def across_channels(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return track(func(filled(input, 1), *args, **kwargs), without(input, 1))

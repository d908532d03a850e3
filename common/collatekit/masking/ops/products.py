"""Linear layers and matrix products."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ragged import each_alone, extents_of, track, without
from ..table import Func, UnsupportedOperation, handles


@handles(F.linear)
def linear(func: Func, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if extents_of(weight) or extents_of(bias):
        raise UnsupportedOperation("takes its weights from a padded tensor")
    return track(func(input, weight, bias), without(input, -1))


@handles("matmul bmm __matmul__")
def matmul(func: Func, input: Tensor, other: Tensor) -> Tensor:
    if other.dim() == 2 and not extents_of(other):
        return track(func(input, other), without(input, -1))
    if input.dim() != other.dim() or input.dim() < 3:
        raise UnsupportedOperation("needs the batch dim in front of both matrices")
    last = input.dim() - 1
    dims = (set(extents_of(input)) - {last}) | (set(extents_of(other)) - {last - 1})
    return each_alone(torch.matmul, [input, other], {}, dims, _batched(input, other))


@handles(F.scaled_dot_product_attention)
def attention(
    func: Func,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: None = None,
    **kwargs: Any,
) -> Tensor:
    if attn_mask is not None:
        raise UnsupportedOperation("is given a mask of its own")
    tensors = [query, key, value]
    return each_alone(func, tensors, kwargs, without(query, -1), _batched(*tensors))


def _batched(*tensors: Tensor) -> list[Tensor]:
    batch = max(map(len, tensors))
    return [tensor for tensor in tensors if len(tensor) == batch]

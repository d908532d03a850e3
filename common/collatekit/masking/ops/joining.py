"""Join tensors along a dim, and split them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..axes import axis_of, has_batch, is_padded, real_mask, replaced
from ..broadcasting import from_right, line_up
from ..dispatch import apply
from ..extent import Extent, find
from ..samples import with_batch
from ..table import Func, rule
from ..tensor import axes_of, in_order, regrouped, require_fixed_dims, shape_of, with_axes
from .batch_dim import as_blocks, join_blocks


@rule("cat concat concatenate", several=True)
def cat(func: Func, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None) -> Tensor:
    tensors = [x for x in tensors if x.shape != (0,)] or tensors  # torch skips these too
    ndim = tensors[0].dim()
    dim = range(ndim)[dim if axis is None else axis]
    if any(has_batch(axes_of(x)[dim]) for x in tensors):
        return join_blocks(tensors, dim)
    labels = [
        tuple(f"own {index}" if d == dim else d - ndim for d in range(ndim))
        for index in range(len(tensors))
    ]
    tensors, found = line_up([in_order(x, [dim]) for x in tensors], labels)
    axes = [found.get(label, ()) for label in from_right(ndim)]
    for d in (d for d, each in enumerate(axes) if has_batch(each)):  # a class token of [1, 1, D]
        tensors = [x if has_batch(*axes_of(x)) else with_batch(x, d, axes[d]) for x in tensors]

    joined = torch.cat(list(tensors), dim)
    axes[dim] = axis_of(sum(shape_of(x)[dim] for x in tensors))
    if not any(is_padded(axes_of(x)[dim]) for x in tensors[:-1]):
        return with_axes(joined, axes)
    masks = [real_mask(replaced(axes, [dim], axes_of(x)[dim]), [dim]) for x in tensors]
    rows = [max(mask.shape[d] for mask in masks) for d in range(ndim)]
    masks = [
        mask.expand([x.shape[d] if d == dim else n for d, n in enumerate(rows)])
        for mask, x in zip(masks, tensors, strict=True)
    ]
    return regrouped(
        with_axes(joined, replaced(axes, [dim])), dim, axes[dim], torch.cat(masks, dim)
    )


@rule("stack", several=True)
def stack(func: Func, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat(torch.cat, [apply(Tensor.unsqueeze, x, dim) for x in tensors], dim)


@rule("split chunk tensor_split split_with_sizes")
def split(func: Func, input: Tensor, sections: Any = None, dim: int = 0, **kwargs: Any) -> Any:
    [sections] = kwargs.values() if sections is None else [sections]  # its name varies
    if has_batch(axes_of(input)[dim]) and not find([sections], Extent):
        return tuple(as_blocks(piece, input, dim) for piece in func(input, sections, dim))
    axes = require_fixed_dims(input, dim)
    return with_axes(func(input, sections, dim), axes)


@rule("unbind")
def unbind(func: Func, input: Tensor, dim: int = 0) -> Any:
    axes = require_fixed_dims(input, dim)
    del axes[dim]
    return with_axes(func(input, dim), axes)

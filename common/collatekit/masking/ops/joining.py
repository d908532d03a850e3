"""Join tensors along a dim, and split them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..axes import Axes, axis_of, batch_dim, has_batch, is_padded, real_mask, replaced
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
    rows = batch_dim(axes)
    if rows is not None:  # a class token of [1, 1, D] has no batch yet
        tensors = [
            x if has_batch(*axes_of(x)) else with_batch(x, rows, axes[rows]) for x in tensors
        ]

    joined = torch.cat(list(tensors), dim)
    axes[dim] = axis_of(sum(shape_of(x)[dim] for x in tensors))
    if not any(is_padded(axes_of(x)[dim]) for x in tensors[:-1]):
        return with_axes(joined, axes)
    # There is padding between the pieces, so each sample's real positions are moved together.
    is_real = _joined_masks(tensors, axes, dim)
    return regrouped(with_axes(joined, replaced(axes, [dim])), dim, axes[dim], is_real)


def _joined_masks(tensors: Sequence[Tensor], axes: Axes, dim: int) -> Tensor:
    """Where `torch.cat` has put real positions along `dim`. Shaped to broadcast."""
    masks = [real_mask(replaced(axes, [dim], axes_of(x)[dim]), [dim]) for x in tensors]
    shape = [max(mask.shape[d] for mask in masks) for d in range(len(axes))]
    pieces = []
    for mask, x in zip(masks, tensors, strict=True):
        shape[dim] = x.shape[dim]
        pieces.append(mask.expand(shape))
    return torch.cat(pieces, dim)


@rule("stack", several=True)
def stack(func: Func, tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return cat(torch.cat, [apply(Tensor.unsqueeze, x, dim) for x in tensors], dim)


@rule("split chunk tensor_split split_with_sizes")
def split(func: Func, input: Tensor, sections: Any = None, dim: int = 0, **kwargs: Any) -> Any:
    if sections is None:
        [sections] = kwargs.values()  # its name varies
    if has_batch(axes_of(input)[dim]) and not find([sections], Extent):
        return tuple(as_blocks(piece, input, dim) for piece in func(input, sections, dim))
    axes = require_fixed_dims(input, dim)
    return with_axes(func(input, sections, dim), axes)


@rule("unbind")
def unbind(func: Func, input: Tensor, dim: int = 0) -> Any:
    axes = require_fixed_dims(input, dim)
    del axes[dim]
    return with_axes(func(input, dim), axes)

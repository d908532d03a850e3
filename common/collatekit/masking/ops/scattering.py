"""Writes to positions that a tensor gives. What the padding would write is sent to a spare one."""

from typing import Any

import torch
from torch import Tensor

from ..axes import has_batch, real_mask
from ..broadcasting import from_right, line_up
from ..dispatch import apply
from ..table import Func, UnsupportedOperation, is_in_place, name_of, rule
from ..tensor import (
    axes_of,
    checked_positions,
    dims_of,
    filled,
    in_order,
    shape_of,
    with_axes,
)
from .pointwise import pointwise


@rule("scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_", several=True)
def scatter(
    func: Func, input: Tensor, dim: int, index: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    if not args:
        args = (kwargs.pop("src" if "src" in kwargs else "value"),)
    source, *options = args
    [dim], labels = dims_of(input, dim), from_right(input.dim())
    written = (*labels[:dim], "written", *labels[dim + 1 :])

    tensors = [in_order(input, [dim]), index]
    if isinstance(source, Tensor):
        tensors.append(source)
    [x, index, *sources], found = line_up(tensors, [written, labels, labels][: len(tensors)])
    index_axes = [found[label] for label in labels]
    axes = [found[label] for label in written]
    _require_every_row(x, index, dim)
    if not has_batch(*axes) or any(source.shape != index.shape for source in sources):
        raise UnsupportedOperation("needs a row for each sample, and a value for each position")

    spare = x.shape[dim]
    index = filled(with_axes(index.view_as(index), index_axes), 0)
    index = checked_positions(index, shape_of(x)[dim], spare)
    index = index + (index >= spare)  # which is still out of range, and so still an error
    index = index.where(real_mask(index_axes, device=index.device), spare)
    spare_shape = [1 if d == dim else size for d, size in enumerate(x.shape)]
    wider = torch.cat([x, x.new_zeros(spare_shape)], dim)
    out_of_place = getattr(Tensor, name_of(func).rstrip("_"))
    wider = out_of_place(wider, dim, index, *(sources or [source]), *options, **kwargs)
    result = with_axes(wider.narrow(dim, 0, spare).contiguous(), axes)
    return pointwise(Tensor.copy_, input, result) if is_in_place(func, kwargs) else result


def _require_every_row(x: Tensor, index: Tensor, dim: int) -> None:
    """Torch takes an index that is smaller than `x`, and doesn't broadcast it."""
    for d in range(x.dim()):
        is_tracked = axes_of(x)[d] or axes_of(index)[d]
        if d != dim and is_tracked and index.shape[d] != x.shape[d]:
            raise UnsupportedOperation("has an index for only some of the rows")


@rule("index_add index_add_", several=True)
def index_add(
    func: Func, input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1
) -> Tensor:
    """A `scatter_add` with the same positions in every row, as an overlap-add has."""
    [dim] = dims_of(input, dim)
    if has_batch(*axes_of(index)):
        raise UnsupportedOperation("gives each sample the positions of all")
    places = tuple(slice(None) if d == dim else None for d in range(source.dim()))
    index = apply(Tensor.__getitem__, index, places)
    index = apply(torch.add, apply(torch.zeros_like, source, dtype=torch.long), index)
    if alpha != 1:
        source = apply(torch.mul, source, alpha)
    scatter_add = Tensor.scatter_add_ if is_in_place(func, {}) else Tensor.scatter_add
    return scatter(scatter_add, input, dim, index, source)

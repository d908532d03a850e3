"""Slices and other choices of positions."""

import operator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..axes import (
    Axes,
    axis_of,
    batch_dim,
    has_batch,
    is_padded,
    is_ragged,
    per_sample,
    positions,
    replaced,
    width_of,
)
from ..broadcasting import broadcast, from_right, line_up
from ..dispatch import apply
from ..extent import BatchSize, Extent, each, find, require_large_enough
from ..samples import call_each, join, with_batch
from ..table import Func, UnsupportedOperation, rule
from ..tensor import (
    PerSample,
    Ragged,
    axes_of,
    checked_positions,
    dims_of,
    filled,
    in_order,
    shape_of,
    take,
    with_axes,
    with_safe_padding,
)
from ..views import as_view_of, note_cut, shares_memory
from .batch_dim import MIXES_SAMPLES, as_blocks, is_row, is_sorting, reorder, row_of
from .pointwise import pointwise


@rule("__getitem__", several=True)
def getitem(func: Func, input: Tensor, index: Any) -> Tensor:
    entries = _one_per_dim(input, index)
    if any(map(_is_mask, entries)):
        return _by_mask(input, entries)
    # Only of a mask: rows of values could be padded again, where the engine doesn't see it.
    if entries and input.dtype in (torch.bool, torch.uint8) and is_row(input, entries[0]):
        if find(entries, (Ragged, Extent)):
            raise UnsupportedOperation(MIXES_SAMPLES)
        return row_of(input, entries[0])[tuple(entries[1:])]
    chosen = [dim for dim, entry in enumerate(entries) if not _is_whole(entry)]
    if len(chosen) == 1 and len(entries) == input.dim():
        [dim] = chosen
        if is_sorting(input, dim, entries[dim]):
            return reorder(input, dim, entries[dim])
    if any(isinstance(entry, Tensor) for entry in entries):
        return _by_positions(input, entries)
    if isinstance(input, PerSample):
        raise UnsupportedOperation("has no batch dim")
    result, dim = input, 0
    for entry in entries:
        if entry is None:
            result = apply(Tensor.unsqueeze, result, dim)
        elif _is_number(entry):
            result = _select(result, dim, entry)
            continue  # that dim is gone
        elif not _is_whole(entry):
            result = _slice(result, dim, entry)
        dim += 1
    return with_axes(input[...], axes_of(input)) if result is input else result


def _is_mask(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.dtype == torch.bool


def _is_whole(entry: Any) -> bool:
    return type(entry) is slice and entry.start is entry.stop is entry.step is None


def _one_per_dim(x: Tensor, index: Any) -> list[Any]:
    """The entries of an index, with tensors for lists, and with `...` written out."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if bool in map(type, entries):
        raise UnsupportedOperation("indexes with True or False")
    entries = [torch.as_tensor(e) if isinstance(e, list | np.ndarray) else e for e in entries]
    masks = list(filter(_is_mask, entries))
    used = sum(e is not None and e is not ... for e in entries) + sum(m.dim() - 1 for m in masks)
    at = next((i for i, entry in enumerate(entries) if entry is ...), len(entries))
    entries[at : at + 1] = [slice(None)] * (x.dim() - used)
    return entries


def _slice(x: Tensor, dim: int, entry: slice) -> Tensor:
    before = (slice(None),) * dim
    if has_batch(axes_of(x)[dim]) and _cuts_at_batch_size(entry):
        return as_blocks(x[(*before, entry)], x, dim)
    x = in_order(x, [dim])
    numbers = [shape_of(x)[dim], entry.start, entry.stop, entry.step]
    if not find(numbers, Extent):
        return with_axes(x[(*before, entry)], axes_of(x))
    start = each(lambda n, *bounds: range(n)[slice(*bounds)].start, *numbers)
    sizes = each(lambda n, *bounds: len(range(n)[slice(*bounds)]), *numbers)
    step = 1 if entry.step is None else operator.index(entry.step)
    axis = axis_of(sizes)
    axes = replaced(axes_of(x), [dim], axis)
    if not start.uniform:
        places = per_sample(start, axes) + positions(axes, dim) * step
        return as_view_of(x, take(x, dim, places, axis))
    if entry.stop is not None and not sizes.uniform:
        note_cut(x)  # what is cut off a short sample lies in the result's padding
    entry = slice(start.single(), start.single() + axis[0].width * step, step)
    return with_axes(x[(*before, entry)], axes)


def _cuts_at_batch_size(entry: slice) -> bool:
    """As `both[:B]` and `both[B:]` do, after `cat` along the batch."""
    bounds = {type(bound) for bound in (entry.start, entry.stop) if bound is not None}
    return bounds == {BatchSize} and entry.step is None


def _select(x: Tensor, dim: int, index: Any) -> Tensor:
    x, size = in_order(x, [dim]), shape_of(x)[dim]
    index = index if type(index) is Extent else int(index)
    if Extent in (type(size), type(index)):
        fits = (-size <= index) & (index < size)
        require_large_enough(fits, size, dim)
        index = index % size
        if not index.uniform:
            picked = take(x, dim, per_sample(index, axes_of(x)), ())
            x, index = as_view_of(x, picked), 0
    return with_axes(x.select(dim, int(index)), axes_of(x)[:dim] + axes_of(x)[dim + 1 :])


def _by_positions(x: Tensor, entries: list[Any]) -> Tensor:
    """Tensors of positions. Their dims replace those they index, or go in front if apart."""
    rest = [slice(None) if isinstance(entry, Tensor) else entry for entry in entries]
    if not all(map(_is_whole, rest)):
        x = apply(Tensor.__getitem__, x, tuple(rest))
    entries = [e if isinstance(e, Tensor) else slice(None) for e in entries if not _is_number(e)]
    axes = axes_of(x)
    dims = [d for d, entry in enumerate(entries) if isinstance(entry, Tensor)]
    is_direct = not (is_padded(*(axes[d] for d in dims)) or find([x, entries], PerSample))
    dim = batch_dim(axes)
    if dim in dims:  # as in x[arange(B), last]
        rows = entries[dim]
        if len(axes[dim]) > 1 or rows.flatten().tolist() != list(range(x.shape[dim])):
            raise UnsupportedOperation("picks from the batch dim")
        own_rows = rows if is_direct else torch.zeros_like(rows)  # a sample alone is in row 0
        entries[dim] = with_batch(own_rows, rows.shape.index(x.shape[dim]), axes[dim])
    indexes, middle = broadcast([entries[d] for d in dims])
    kept = [axis for d, axis in enumerate(axes) if d not in dims]
    if has_batch(*kept) and has_batch(*middle):
        raise UnsupportedOperation("gives each sample the positions of all")
    first = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0
    result = [*kept[:first], *middle, *kept[first:]]
    for d, index in zip(dims, indexes, strict=True):
        entries[d] = with_safe_padding(index if is_direct else _by_row(index, middle), 0)
    if is_direct:
        return with_axes(x[tuple(entries)], result)
    return join(call_each(Tensor.__getitem__, (x, tuple(entries)), {}), result)


def _by_row(index: Tensor, axes: Axes) -> Tensor:
    """A plain index, such as `lengths - 1`, with the batch in the dim that lines up with it."""
    own = axes[len(axes) - index.dim() :]
    dim = batch_dim(own)
    if dim is None or has_batch(*axes_of(index)):
        return index
    return with_batch(index, dim, own[dim])


def _is_number(entry: Any) -> bool:
    return not (entry is None or isinstance(entry, slice | Tensor))


def _real_only(x: Tensor, entries: list[Any]) -> tuple[Tensor, Tensor]:
    """`x`, and the mask in `entries` with False in its padding."""
    mask, *rest = entries
    if not isinstance(mask, Tensor) or not all(map(_is_whole, rest)):
        raise UnsupportedOperation("indexes with a mask that doesn't begin at dim 0")
    if is_ragged(*axes_of(x)[mask.dim() :]) or has_batch(*axes_of(x)[mask.dim() :]):
        raise UnsupportedOperation("indexes with a mask that leaves out the batch or a ragged dim")
    [x, mask], axes = line_up([x, mask], [tuple(range(x.dim())), tuple(range(mask.dim()))])
    return x, filled(with_axes(mask.clone(), [axes[dim] for dim in range(mask.dim())]), False)


def _by_mask(x: Tensor, entries: list[Any]) -> Tensor:
    """As in any batch, it lists the chosen positions of all samples. Only real ones count."""
    x, mask = _real_only(x, entries)
    return x[mask]


@rule("masked_select", several=True)
def masked_select(func: Func, input: Tensor, mask: Tensor) -> Tensor:
    [input, mask], axes = broadcast([input, mask])
    shape = torch.broadcast_shapes(input.shape, mask.shape)
    input, mask = (with_axes(x.expand(shape), axes) for x in (input, mask))
    return _by_mask(input, [mask])


@rule("__setitem__", several=True)
def setitem(func: Func, input: Tensor, index: Any, value: Any) -> None:
    entries = _one_per_dim(input, index)
    if isinstance(input, PerSample):
        raise UnsupportedOperation("writes the batch to a tensor with no batch dim")
    if any(map(_is_mask, entries)):
        x, mask = _real_only(input, entries)
        if x is not input or any(is_ragged(*axes_of(v)) for v in find([value], Tensor)):
            raise UnsupportedOperation("writes a padded tensor through a mask")
        return func(input, mask, value)
    if entries and is_row(input, entries[0]):
        if find([entries, value], (Ragged, Extent)):
            raise UnsupportedOperation("writes values of the whole batch to one sample's row")
        return func(row_of(input, entries[0]), tuple(entries[1:]), value)
    part = getitem(Tensor.__getitem__, input, index)
    write = Tensor.copy_ if isinstance(value, Tensor) else Tensor.fill_
    if shares_memory(part, input):
        pointwise(write, part, value)
        return None
    # The part is a copy, as x[:, -1] is. So write to each sample, and put the samples back.
    axes, dim = axes_of(input), batch_dim(axes_of(input))
    if dim is None or not _is_whole([entry for entry in entries if entry is not None][dim]):
        raise UnsupportedOperation("writes to positions that aren't one block in every sample")

    def written(sample: Tensor, index: Any, value: Tensor) -> Tensor:
        sample = sample.clone()
        func(sample, index, value)
        return sample

    part = pointwise(write, with_axes(part.detach().clone(), axes_of(part)), value)
    whole = join(call_each(written, (input, tuple(entries), part), {}), axes)
    pointwise(Tensor.copy_, input, whole)
    return None


@rule("narrow")
def narrow(func: Func, input: Tensor, dim: int, start: Any, length: Any) -> Tensor:
    size = shape_of(input)[dim]
    start = start + size * (start < 0)
    fits = (start >= 0) & (start + length <= size)
    require_large_enough(fits, size, dim)
    return _slice(input, dim % input.dim(), slice(start, start + length))


@rule("diagonal")
def diagonal(func: Func, input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    dims, offset = dims_of(input, [dim1, dim2]), int(offset)
    x = in_order(input, dims)
    rows, columns = (shape_of(x)[dim] for dim in dims)
    size = each(_diagonal_length, rows, columns, offset)
    result = func(x, offset, dim1, dim2)
    if type(size) is Extent:  # the longest rows and the longest columns may not be one sample's
        result = result.narrow(-1, 0, width_of(size))
    kept = [axis for dim, axis in enumerate(axes_of(x)) if dim not in dims]
    return with_axes(result, [*kept, axis_of(size)])


def _diagonal_length(rows: int, columns: int, offset: int) -> int:
    return max(0, min(rows + min(offset, 0), columns - max(offset, 0)))


@rule("select index_select", several=True)
def select(func: Func, input: Tensor, dim: int, index: Any) -> Tensor:
    return getitem(Tensor.__getitem__, input, (*[slice(None)] * (dim % input.dim()), index))


@rule("gather", several=True)
def gather(func: Func, input: Tensor, dim: int, index: Tensor) -> Tensor:
    [dim], labels = dims_of(input, dim), from_right(input.dim())
    own = tuple("picked" if d == dim else label for d, label in enumerate(labels))
    [x, index], found = line_up([in_order(input, [dim]), index], [own, labels])
    axes = [found[label] for label in labels]
    if any(axes[d] and index.shape[d] == 1 < x.shape[d] for d in range(x.dim()) if d != dim):
        raise UnsupportedOperation("has an index for only some of the rows")
    index = with_safe_padding(with_axes(index.view_as(index), axes), 0)
    index = checked_positions(index, shape_of(x)[dim], x.shape[dim])
    return with_axes(func(x, dim, index), axes)


@rule(F.embedding)
def embedding(func: Func, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    axes = [*axes_of(input), ()]
    # These depend on which rows were looked up, and the padding would look up row 0.
    if any(kwargs[option] for option in ("max_norm", "scale_grad_by_freq", "sparse")):
        return join(call_each(func, (input, weight, *args), kwargs), axes)
    return with_axes(func(with_safe_padding(input, 0), weight, *args, **kwargs), axes)


@rule("one_hot")
def one_hot(func: Func, input: Tensor, num_classes: int = -1) -> Tensor:
    return with_axes(func(filled(input, 0), num_classes), [*axes_of(input), ()])

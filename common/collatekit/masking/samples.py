"""The slow way, which is always exact: call torch on each sample, and join the results."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .axes import (
    Axes,
    Axis,
    Part,
    axis_of,
    batch_dim,
    has_batch,
    is_ragged,
    is_reordered,
    replaced,
    samples_in_rows,
)
from .extent import BatchSize, Extent, find, substitute
from .forward_pass import current_pass
from .table import Func, UnsupportedOperation
from .tensor import PerSample, Ragged, axes_of, with_axes


def sample_count(values: Sequence[Any]) -> int:
    axes = [a for x in values for a in ([axis_of(x)] if isinstance(x, Extent) else x.axes)]
    counts = {len(p.sizes) or p.width for axis in axes for p in axis if p.sizes or p.is_batch}
    counts |= {len(x.samples) for x in values if isinstance(x, PerSample)}
    if len(counts) != 1:
        raise UnsupportedOperation(f"needs one batch, and gets batches of {sorted(counts)}")
    return counts.pop()


def samples_of(x: Tensor, count: int) -> list[Tensor]:
    """`split_samples`, for a caller that also deals out plain arguments by row."""
    if is_reordered(*axes_of(x)):
        raise UnsupportedOperation("is given a batch that the model has sorted")
    return split_samples(x, count)


def split_samples(x: Tensor, count: int) -> list[Tensor]:
    """What `x` is for each sample alone: unpadded, and with a batch of one."""
    if isinstance(x, PerSample):
        return x.samples
    axes = [axis or (Part(n),) for axis, n in zip(axes_of(x), x.shape, strict=True)]
    parts = [part for axis in axes for part in axis]
    whole = x.view([part.width for part in parts])
    dim = batch_dim([(part,) for part in parts])
    rows = [whole] * count if dim is None else whole.split(1, dim)
    if is_reordered(*axes):
        order = samples_in_rows(*axes)
        rows = [rows[order.index(sample)] for sample in range(count)]
    samples = []
    for index, row in enumerate(rows):
        for dim, part in enumerate(parts):
            row = row.narrow(dim, 0, part.sizes[index]) if part.is_padded else row
        shape = [own_size(axis, index) for axis in axes]
        samples.append(row.reshape(shape) if len(parts) > len(axes) else row)
    return samples


def own_size(axis: Axis, sample: int) -> int:
    return math.prod(part.own(sample) for part in axis)


def call_each(func: Func, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    values = find((args, kwargs), (Ragged, Extent))
    count = sample_count(values)
    own = {id(x): x.values if isinstance(x, Extent) else split_samples(x, count) for x in values}
    results = []
    for index in range(count):
        mine = {key: column[index] for key, column in own.items()}
        own_args, own_kwargs = substitute((args, kwargs), (Ragged, Extent), lambda x: mine[id(x)])  # noqa: B023
        try:
            results.append(func(*own_args, **own_kwargs))
        except (RuntimeError, IndexError, ValueError) as error:
            raise UnsupportedOperation(f"fails on sample {index} alone: {error}") from error
    return results


def join(results: Sequence[Any], like: Axes | None = None) -> Any:
    """Each sample's result as one, with the batch and the ragged dims where `like` has them."""
    first = results[0]
    if isinstance(first, tuple | list) and all(len(other) == len(first) for other in results):
        return type(first)([join(parts, like) for parts in zip(*results, strict=True)])
    if not isinstance(first, Tensor):
        if all(type(other) is type(first) and (other == first) is True for other in results):
            return first
        if all(isinstance(other, int | float) for other in results):
            return Extent(results)
        raise UnsupportedOperation(f"gives each sample its own {type(first).__name__}")
    like = [()] * first.dim() if like is None else like
    if any(result.dim() != len(like) for result in results):
        raise UnsupportedOperation("doesn't keep the number of dims")
    axes = []
    for axis, sizes in zip(like, zip(*(r.shape for r in results), strict=True), strict=True):
        size = Extent(sizes)
        if not has_batch(axis):
            axis = axis_of(size) if is_ragged(axis) or not size.uniform else ()
        elif any(n != own_size(axis, index) for index, n in enumerate(sizes)):
            raise UnsupportedOperation("doesn't keep the batch dim")
        axes.append(axis)
    if has_batch(*axes):
        return _padded(results, axes)
    widths = [max(sizes) for sizes in zip(*(result.shape for result in results), strict=True)]
    return make_per_sample(first.new_zeros(()).expand(widths), results, axes)


def _padded(results: Sequence[Tensor], axes: Axes) -> Tensor:
    axes_in_full = [axis or (Part(n),) for axis, n in zip(axes, results[0].shape, strict=True)]
    parts = [part for axis in axes_in_full for part in axis]
    rows = []
    for index, result in enumerate(results):
        row = result.reshape([p.own(index) for p in parts]) if len(parts) > len(axes) else result
        gaps = [0 if part.is_batch else part.width - part.own(index) for part in reversed(parts)]
        rows.append(F.pad(row, [n for gap in gaps for n in (0, gap)]) if any(gaps) else row)
    rows = [rows[sample] for sample in samples_in_rows(*axes)]
    whole = torch.cat(rows, [part.is_batch for part in parts].index(True)).contiguous()
    shape = [math.prod(part.width for part in axis) for axis in axes_in_full]
    return with_axes(whole.view(shape) if len(parts) > len(axes) else whole, axes)


def make_per_sample(x: Tensor, samples: Sequence[Tensor], axes: Axes) -> Tensor:
    x.__class__ = PerSample
    vars(x).update(axes=tuple(axes), samples=list(samples))
    return x


def with_batch(x: Tensor, dim: int, axis: Axis) -> Tensor:
    """`x`, which has no batch, once it is known that its `dim` lines up with the batch `axis`."""
    axes = replaced(axes_of(x), [dim], axis)
    shape = [math.prod(part.width for part in axis) if d == dim else -1 for d in range(x.dim())]
    if not isinstance(x, PerSample):
        return with_axes(x.expand(shape), axes)
    if x.shape[dim] == 1:
        rows = [s.repeat_interleave(own_size(axis, i), dim) for i, s in enumerate(x.samples)]
        return join(rows, axes)
    if is_ragged(axis):
        raise UnsupportedOperation("meets a dim in which the batch is merged with a ragged one")
    if not current_pass().may_guess_the_batch_dim:
        raise UnsupportedOperation("lines the batch up with a dim that only happens to be as long")
    count, only = len(x.samples), replaced([()] * x.dim(), [dim], axis)
    rows = [
        split_samples(with_axes(s.expand(shape), only), count)[i] for i, s in enumerate(x.samples)
    ]
    return join(rows, axes)


def with_leading_batch(x: Tensor, count: int) -> Tensor:
    """For a tensor that nothing ties to the batch: a first dim of that length is taken for it."""
    if has_batch(*axes_of(x)) or x.shape[:1] != (count,) or axes_of(x)[0]:
        return x
    return with_batch(x, 0, axis_of(BatchSize(count)))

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
    padded_width,
    replaced,
    samples_in_rows,
)
from .extent import BatchSize, Extent, find, substitute
from .forward_pass import current_pass
from .table import Func, UnsupportedOperation
from .tensor import PerSample, Ragged, axes_of, with_axes


def sample_count(values: Sequence[Any]) -> int:
    """The size of the batch that these tracked tensors and sizes belong to."""
    counts = set()
    for value in values:
        if isinstance(value, PerSample):
            counts.add(len(value.samples))
        axes = [axis_of(value)] if isinstance(value, Extent) else value.axes
        parts = [part for axis in axes for part in axis]
        counts.update(len(part.sizes) for part in parts if part.sizes)
        counts.update(part.width for part in parts if part.is_batch)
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
    axes = _with_fixed_parts(axes_of(x), x.shape)
    parts = [part for axis in axes for part in axis]
    whole = x.view([part.width for part in parts])  # one dim for each part
    batch = batch_dim([(part,) for part in parts])
    if batch is None:
        rows = dict.fromkeys(range(count), whole)
    else:
        rows = dict(zip(samples_in_rows(*axes), whole.split(1, batch), strict=True))

    samples = []
    for sample, row in sorted(rows.items()):
        for dim, part in enumerate(parts):
            if part.is_padded:
                row = row.narrow(dim, 0, part.sizes[sample])
        if len(parts) > len(axes):
            row = row.reshape([own_size(axis, sample) for axis in axes])
        samples.append(row)
    return samples


def _with_fixed_parts(axes: Axes, shape: Sequence[int]) -> list[Axis]:
    """The axes, with a part in place of each (), so that the parts make up the whole shape."""
    return [axis or (Part(width),) for axis, width in zip(axes, shape, strict=True)]


def own_size(axis: Axis, sample: int) -> int:
    """The size of a tracked dim when that sample is alone."""
    return math.prod(part.own(sample) for part in axis)


def call_each(func: Func, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Each sample's result, from its own part of every tracked tensor and size in the arguments."""
    tracked = find((args, kwargs), (Ragged, Extent))
    count = sample_count(tracked)
    own = {id(x): x.values if isinstance(x, Extent) else split_samples(x, count) for x in tracked}

    def call(sample: int) -> Any:
        arguments = substitute((args, kwargs), (Ragged, Extent), lambda x: own[id(x)][sample])
        try:
            return func(*arguments[0], **arguments[1])
        except (RuntimeError, IndexError, ValueError) as error:
            raise UnsupportedOperation(f"fails on sample {sample} alone: {error}") from error

    return [call(sample) for sample in range(count)]


def join(results: Sequence[Any], like: Axes | None = None) -> Any:
    """Each sample's result as one, with the batch and the ragged dims where `like` has them."""
    first = results[0]
    if isinstance(first, tuple | list) and all(len(other) == len(first) for other in results):
        return type(first)([join(parts, like) for parts in zip(*results, strict=True)])
    if not isinstance(first, Tensor):
        return _join_values(results)
    if like is None:
        like = [()] * first.dim()
    if any(result.dim() != len(like) for result in results):
        raise UnsupportedOperation("doesn't keep the number of dims")

    sizes_by_dim = list(zip(*(result.shape for result in results), strict=True))
    axes = list(map(_joined_axis, like, sizes_by_dim))
    if has_batch(*axes):
        return _pad_and_join(results, axes)
    stand_in = first.new_zeros(()).expand([max(sizes) for sizes in sizes_by_dim])
    return make_per_sample(stand_in, results, axes)


def _join_values(results: Sequence[Any]) -> Any:
    """For results that are no tensors: the one that all agree on, or numbers as an `Extent`."""
    first = results[0]
    if all(type(other) is type(first) and (other == first) is True for other in results):
        return first
    if all(isinstance(other, int | float) for other in results):
        return Extent(results)
    raise UnsupportedOperation(f"gives each sample its own {type(first).__name__}")


def _joined_axis(like: Axis, sizes: Sequence[int]) -> Axis:
    if has_batch(like):
        if any(size != own_size(like, sample) for sample, size in enumerate(sizes)):
            raise UnsupportedOperation("doesn't keep the batch dim")
        return like
    if is_ragged(like) or len(set(sizes)) > 1:
        return axis_of(Extent(sizes))
    return ()


def _pad_and_join(results: Sequence[Tensor], axes: Axes) -> Tensor:
    """The inverse of `split_samples`."""
    full_axes = _with_fixed_parts(axes, results[0].shape)
    parts = [part for axis in full_axes for part in axis]
    has_merged_dims = len(parts) > len(axes)
    rows = []
    for sample in samples_in_rows(*axes):
        row = results[sample]
        if has_merged_dims:
            row = row.reshape([part.own(sample) for part in parts])
        gaps = [0 if part.is_batch else part.width - part.own(sample) for part in parts]
        if any(gaps):
            row = F.pad(row, [amount for gap in reversed(gaps) for amount in (0, gap)])
        rows.append(row)
    whole = torch.cat(rows, [part.is_batch for part in parts].index(True)).contiguous()
    if has_merged_dims:
        whole = whole.view(list(map(padded_width, full_axes)))
    return with_axes(whole, axes)


def make_per_sample(x: Tensor, samples: Sequence[Tensor], axes: Axes) -> Tensor:
    """Turn `x` itself into a `PerSample`, so that every name for it sees the change."""
    x.__class__ = PerSample
    vars(x).update(axes=tuple(axes), samples=list(samples))
    return x


def with_batch(x: Tensor, dim: int, axis: Axis) -> Tensor:
    """`x`, which has no batch, once it is known that its `dim` lines up with the batch `axis`."""
    axes = replaced(axes_of(x), [dim], axis)
    shape = [padded_width(axis) if d == dim else -1 for d in range(x.dim())]
    if not isinstance(x, PerSample):
        return with_axes(x.expand(shape), axes)
    if x.shape[dim] == 1:
        rows = [s.repeat_interleave(own_size(axis, i), dim) for i, s in enumerate(x.samples)]
        return join(rows, axes)
    if is_ragged(axis):
        raise UnsupportedOperation("meets a dim in which the batch is merged with a ragged one")
    if not current_pass().may_guess_the_batch_dim:
        raise UnsupportedOperation("lines the batch up with a dim that only happens to be as long")

    # Each sample's tensor has rows for the whole batch, of which it keeps its own.
    only_batch = replaced([()] * x.dim(), [dim], axis)
    rows = []
    for sample, tensor in enumerate(x.samples):
        tracked = with_axes(tensor.expand(shape), only_batch)
        rows.append(split_samples(tracked, len(x.samples))[sample])
    return join(rows, axes)


def with_leading_batch(x: Tensor, count: int) -> Tensor:
    """For a tensor that nothing ties to the batch: a first dim of that length is taken for it."""
    if has_batch(*axes_of(x)) or x.shape[:1] != (count,) or axes_of(x)[0]:
        return x
    return with_batch(x, 0, axis_of(BatchSize(count)))

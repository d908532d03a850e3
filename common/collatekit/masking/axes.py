"""What each dim of a padded tensor is made of, and the masks that follow from that.

    x [B, L, D]         (batch,)  (L,)  ()
    x.transpose(0, 1)   (L,)  (batch,)  ()
    x.view(B * L, D)    (batch, L)  ()
    heads in the batch  (batch, 8)  (L,)  ()

A dim of a fixed size is (). Each ragged part has its padding at its end.
"""

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.devices import send
from .extent import BatchSize, Extent
from .symbolic_sizes import RECORDER, SymbolicSize, size_device, widest_float
from .table import UnsupportedOperation


class Part(NamedTuple):
    """One factor of a dim: the batch, a ragged size or a fixed size."""

    width: int  # in the padded tensor
    sizes: Any = ()  # each sample's own, if it is ragged: a tuple, or a traced `SymbolicSize`
    is_batch: bool = False
    is_padded: bool = False  # a part is ragged, but not padded, if its sizes happen to be equal
    order: tuple[int, ...] = ()  # of a batch that the model has sorted: the sample in each row

    @property
    def size(self) -> Any:
        """What the model is told."""
        if self.is_batch:
            size = BatchSize(self.width)
            size.order = self.order
            return size
        return Extent(self.sizes) if self.sizes else self.width

    def own(self, sample: int) -> int:
        """Its size when that sample is alone."""
        if self.is_batch:
            return 1
        return self.sizes[sample] if self.sizes else self.width


Axis = tuple[Part, ...]  # outermost first
Axes = Sequence[Axis]


def axis_of(size: Any) -> Axis:
    """The axis of a dim to which the model gives that size."""
    if type(size) is Extent:
        return (Part(width_of(size), size.values, is_padded=not size.uniform),)
    if type(size) is BatchSize:
        return (Part(int(size), is_batch=True, order=size.order),)
    return ()


@lru_cache(maxsize=256)
def size_of(axis: Axis) -> Any:
    """What the model is told: the size in a batch of B samples that are all like this one."""
    size = axis[0].size if len(axis) == 1 else math.prod(part.size for part in axis)
    if type(size) is Extent and has_batch(axis):
        return Extent(size.values, origin=axis)
    return size


def width_of(size: Any) -> Any:
    """The padded size that holds `size` for every sample."""
    if type(size) is not Extent:
        return size
    return size.values.widest if type(size.values) is SymbolicSize else max(size.values)


@lru_cache(maxsize=256)
def has_batch(*axes: Axis) -> bool:
    return any(part.is_batch for axis in axes for part in axis)


@lru_cache(maxsize=256)
def is_ragged(*axes: Axis) -> bool:
    return any(part.sizes for axis in axes for part in axis)


@lru_cache(maxsize=256)
def is_padded(*axes: Axis) -> bool:
    return any(part.is_padded for axis in axes for part in axis)


def padded_width(axis: Axis) -> int:
    """The size of a tracked dim in the padded tensor."""
    return math.prod(part.width for part in axis)


def is_reordered(*axes: Axis) -> bool:
    return any(part.order for axis in axes for part in axis)


def samples_in_rows(*axes: Axis) -> Sequence[int]:
    """The sample in each row of the batch. Sizes are always listed by sample, and not by row."""
    batch = next(part for axis in axes for part in axis if part.is_batch)
    return batch.order or range(batch.width)


def batch_dim(axes: Axes) -> int | None:
    return next((dim for dim, axis in enumerate(axes) if has_batch(axis)), None)


def replaced(axes: Axes, dims: Iterable[int], axis: Axis = ()) -> list[Axis]:
    """A copy of `axes` with `axis` in each of `dims`. By default they become fixed."""
    result = list(axes)
    for dim in dims:
        result[dim] = axis
    return result


def positions(axes: Axes, dim: int, index: int = 0) -> Tensor:
    """For each place along `dim`, its position in that dim's part `index`. Shaped to broadcast."""
    widths = [part.width for part in axes[dim]]
    inner, width = math.prod(widths[index + 1 :]), math.prod(widths)
    steps = torch.arange(width, device=size_device()) // inner % widths[index]
    return steps.view([width if d == dim % len(axes) else 1 for d in range(len(axes))])


def per_sample(number: Any, axes: Axes) -> Tensor:
    """An `Extent` as a tensor, shaped to broadcast. Any other number does so as it is."""
    if type(number) is not Extent:
        return number
    dim = batch_dim(axes)
    if dim is None:
        raise UnsupportedOperation("needs each sample's size in a tensor that has no batch dim")
    index = [part.is_batch for part in axes[dim]].index(True)
    batch = axes[dim][index]
    if len(number.values) != batch.width:
        raise UnsupportedOperation(f"combines the sizes {number!r} with another batch")
    values = _as_tensor(number)
    if batch.order:
        values = values[list(batch.order)]
    if len(axes[dim]) > 1:
        values = values[positions(axes, dim, index)]
    return values.view([-1 if d == dim else 1 for d in range(len(axes))])


def batch_total(count: Any) -> Any:
    """The real positions of all samples, from a `count` that has B in it, as `numel()` has."""
    batch_size = len(count.values)
    is_traced = type(count.values) is SymbolicSize
    total = _as_tensor(count).sum() if is_traced else sum(count.values)
    return total / batch_size if isinstance(count, float) else total // batch_size


def _as_tensor(number: Any) -> Tensor:
    """[B]. Sizes enter tensors only here."""
    if type(number.values) is SymbolicSize:
        return number.values.tensor
    dtype = widest_float() if isinstance(number, float) else None
    return torch.tensor(number.values, dtype=dtype, device=size_device())


def real_mask(
    axes: Axes,
    dims: Iterable[int] | None = None,
    device: Any = None,
    dtype: torch.dtype = torch.bool,
) -> Tensor:
    """1 where `dims` hold no padding, shaped to broadcast. Don't write to it."""
    chosen = range(len(axes)) if dims is None else tuple(dims)
    # Only a key for the cache: a mask from inference mode or from a trace is no use outside it.
    context = torch.is_inference_mode_enabled(), RECORDER.get()
    return _real_mask(tuple(axes), chosen, device or size_device(), dtype, context)


@lru_cache(maxsize=64)  # a net has few shapes, and many layers with each
def _real_mask(axes: Axes, dims: Sequence[int], device: Any, dtype: Any, context: Any) -> Tensor:
    mask = torch.ones([1] * len(axes), dtype=torch.bool, device=size_device())
    for dim in dims:
        for index, part in enumerate(axes[dim]):
            if part.is_padded:
                mask = mask & (positions(axes, dim, index) < per_sample(part.size, axes))
    return send(mask, device, dtype)


@lru_cache(maxsize=64)
def real_bits(axes: Axes, device: Any, dtype: torch.dtype) -> Tensor:
    """`real_mask`, with every bit set where it has a 1."""
    return -real_mask(axes, None, device, dtype)

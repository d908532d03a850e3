"""`Padded` to `Ragged` on the way into a model, and back on the way out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.nested import leaves, mapped
from ..containers import Padded
from ..rules import Pad
from .axes import (
    axis_of,
    batch_dim,
    has_batch,
    is_ragged,
    is_reordered,
    real_mask,
    replaced,
    size_of,
)
from .counts import as_one_number, counts_whole_batch
from .dispatch import untracked
from .extent import BatchSize, Extent
from .forward_pass import ForwardPass, current_pass
from .plain_arguments import possible_batch_dims
from .samples import sample_count, with_batch
from .table import Call, UnsupportedOperation
from .tensor import PerSample, Ragged, axes_of, filled, in_order, with_axes
from .views import check_fresh


def enter(call: Call) -> Call:
    """The arguments, with a `Ragged` for each `Padded`."""

    def entered(value: Any) -> Any:
        if Padded not in map(type, leaves(value)):
            return value  # itself, since the model may write to it
        return mapped(value, lambda x: _cropped(x) if type(x) is Padded else x)

    with untracked():
        return tuple(map(entered, call[0])), {name: entered(x) for name, x in call[1].items()}


def new_pass(call: Call, **settings: Any) -> ForwardPass:
    """The notes for a forward pass on arguments that `enter` gave."""
    first = next(x for x in leaves(call) if isinstance(x, Ragged))
    count = sample_count([first])
    has_plain_rows = len(possible_batch_dims(call, count)) > 1
    return ForwardPass(count, may_know_batch_size=has_plain_rows, **settings)


def on_side(batch: Padded, side: str) -> Padded:
    """In the same shape, with the padding on that side of each sample."""
    if batch.side == side:
        return batch
    return Pad(0, dims=batch.dims, size=batch._extent()[1:], side=side)(batch.unbind())


def on_the_side_of(inputs: list[Padded], output: Any) -> Any:
    """Each `Padded` in `output` takes the side of an input with its sizes, or else of the first."""

    def moved(x: Any) -> Any:
        if type(x) is not Padded:
            return x
        like = next((batch for batch in inputs if torch.equal(batch.sizes, x.sizes)), inputs[0])
        return on_side(x, like.side)

    return output if all(x.side == "right" for x in inputs) else mapped(output, moved)


def _cropped(value: Padded) -> Tensor:
    """Tracked, padded on the right, and no wider than its largest sample."""
    batch = on_side(value, "right")
    data, columns = batch.data, batch.sizes.T.tolist()
    for dim, sizes in zip(batch._axes, columns, strict=True):
        if data.shape[dim] > max(sizes):
            data = data.narrow(dim, 0, max(sizes))
    return tracked(data, batch._axes, list(map(Extent, columns)))


def tracked(data: Tensor, dims: Sequence[int], sizes: Sequence[Extent]) -> Tensor:
    """A copy of `data` that knows its sizes, and has zeros in its padding, which may hold NaN."""
    axes = [axis_of(BatchSize(len(data))), *axes_of(data)[1:]]
    for dim, size in zip(dims, sizes, strict=True):
        axes[dim] = axis_of(size)
    return with_axes(data.masked_fill(~real_mask(axes, dims, data.device), 0), axes)


def leave(output: Any) -> Any:
    """The model's output, with a `Padded` or a `Packed` for each tensor whose size varies."""
    if any(current_pass().unvisited_rows):
        raise UnsupportedOperation("it picks some rows of the batch dim, and not the others")
    if any(map(_is_count, leaves(output))):
        output = mapped(output, lambda x: as_one_number(x) if _is_count(x) else x)
    with untracked():
        return mapped(output, to_padded)


def _is_count(x: Any) -> bool:
    return type(x) is Extent and x.counts_batch and (x.uniform or counts_whole_batch(x))


def to_padded(x: Any) -> Any:
    """A `Ragged` as a batch-first `Padded` with zeros in its padding. Call it in `untracked()`."""
    if isinstance(x, PackedSequence) and isinstance(x.batch_sizes, Ragged):  # it has no padding
        return x._replace(batch_sizes=x.batch_sizes.clone())
    data, sizes = batch_first(x)
    return padded(data, {dim: size.values for dim, size in sizes.items()})


class MergedDim(int):
    """A ragged dim that the model had merged with the batch, as in [B * T, V]."""


def padded(data: Any, sizes: dict[int, Any]) -> Any:
    """The container for what `batch_first` gave."""
    if not sizes:
        return data
    table = torch.tensor([*sizes.values()], device="cpu").T.contiguous()  # [B, ragged dims]
    batch = Padded(data, table, tuple(map(int, sizes)))
    return batch.to_packed() if MergedDim in map(type, sizes) else batch


def batch_first(x: Any) -> tuple[Any, dict[int, Extent]]:
    """The plain tensor, and the sizes in each of its ragged dims, which count from the end."""
    if not isinstance(x, Ragged):
        return x, {}
    check_fresh(x)
    if is_reordered(*x.axes):
        raise UnsupportedOperation("an output has its samples in another order than the input")
    if not has_batch(*x.axes) and (isinstance(x, PerSample) or is_ragged(*x.axes)):
        x = _with_batch_dim(x)
    dim = batch_dim(x.axes)
    if dim is None or not is_ragged(*x.axes):
        return x.view_as(x), {}
    if len(x.axes[dim]) > 1:
        return _unmerged(x, dim)
    x = in_order(x, set(range(x.dim())) - {dim})
    axes = [axis for d, axis in enumerate(x.axes) if d != dim]
    sizes = {d - len(axes): size_of(axis) for d, axis in enumerate(axes) if axis}
    return filled(x, 0).movedim(dim, 0), sizes


def _with_batch_dim(x: Any) -> Any:
    """An output such as `arange(L)[None]`, with the batch in the dim that the model left for it."""
    count = sample_count([x])
    fitting = (1, count) if current_pass().may_guess_the_batch_dim else (1,)
    dims = [dim for dim, size in enumerate(x.shape) if size in fitting and not x.axes[dim]]
    if not is_ragged(*x.axes):  # it keeps its layout, so the caller will look in dim 0
        dims = [dim for dim in dims if dim == 0]
    batch = axis_of(BatchSize(count))
    if dims:
        return with_batch(x, dims[0], batch)
    if count == 1 and type(x) is Ragged:  # a batch of one leaves no trace in x.view(-1, V)
        dim = next(dim for dim, axis in enumerate(x.axes) if axis)
        return with_axes(x.view_as(x), replaced(x.axes, [dim], batch + x.axes[dim]))
    raise UnsupportedOperation("an output varies by sample, but has no batch dim")


def _unmerged(x: Any, dim: int) -> tuple[Tensor, dict[int, Extent]]:
    """[B * T, V] or [T * B, V] as [B, T, V], where each sample has the rows that it has alone."""
    if is_ragged(*replaced(x.axes, [dim])):
        raise UnsupportedOperation("a ragged output has the batch merged with another dim")
    parts = x.axes[dim]
    place = [part.is_batch for part in parts].index(True)
    rows = parts[:place] + parts[place + 1 :]
    apart = x.unflatten(dim, [part.width for part in parts]).movedim(dim + place, 0)
    apart = apart.flatten(dim + 1, dim + len(rows))
    axes = [(parts[place],), *replaced(x.axes, [dim], rows)]
    apart = in_order(with_axes(apart, axes), [dim + 1])
    return apart.view_as(apart), {MergedDim(dim - x.dim()): size_of(rows)}

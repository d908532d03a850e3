"""`Padded` to `Ragged` on the way into a model, and back on the way out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.nested import leaves, mapped
from ..containers import Padded
from ..rules import Pad
from .axes import axis_of, batch_dim, is_ragged, real_mask, size_of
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
    def entered(value: Any) -> Any:
        if Padded not in map(type, leaves(value)):
            return value  # itself, since the model may write to it
        return mapped(value, lambda x: _cropped(x) if type(x) is Padded else x)

    with untracked():
        return tuple(map(entered, call[0])), {name: entered(x) for name, x in call[1].items()}


def new_pass(call: Call, **settings: Any) -> ForwardPass:
    """For arguments that have entered."""
    count = sample_count([next(x for x in leaves(call) if isinstance(x, Ragged))])
    return ForwardPass(
        count, may_know_batch_size=len(possible_batch_dims(call, count)) > 1, **settings
    )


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
    batch = on_side(value, "right")
    data, columns = batch.data, batch.sizes.T.tolist()
    for dim, sizes in zip(batch._axes, columns, strict=True):
        data = data.narrow(dim, 0, max(sizes)) if data.shape[dim] > max(sizes) else data
    return tracked(data, batch._axes, list(map(Extent, columns)))


def tracked(data: Tensor, dims: Sequence[int], sizes: Sequence[Extent]) -> Tensor:
    """A copy of `data` that knows its sizes, and has zeros in its padding, which may hold NaN."""
    axes = [axis_of(BatchSize(len(data))), *axes_of(data)[1:]]
    for dim, size in zip(dims, sizes, strict=True):
        axes[dim] = axis_of(size)
    return with_axes(data.masked_fill(~real_mask(axes, dims, data.device), 0), axes)


def leave(output: Any) -> Any:
    if any(map(_is_count, leaves(output))):
        output = mapped(output, lambda x: as_one_number(x) if _is_count(x) else x)
    with untracked():
        return mapped(output, to_padded)


def _is_count(x: Any) -> bool:
    return type(x) is Extent and x.counts_batch and (x.uniform or counts_whole_batch(x))


def to_padded(x: Any) -> Any:
    """A `Ragged` as a batch-first `Padded` with zeros in its padding. Call it in `untracked()`."""
    data, sizes = batch_first(x)
    return padded(data, {dim: size.values for dim, size in sizes.items()})


def padded(data: Any, sizes: dict[int, Any]) -> Any:
    if not sizes:
        return data
    return Padded(data, torch.tensor([*sizes.values()], device="cpu").T.contiguous(), (*sizes,))


def batch_first(x: Any) -> tuple[Any, dict[int, Extent]]:
    """The plain tensor, and the sizes in each of its ragged dims, which count from the end."""
    if not isinstance(x, Ragged):
        return x, {}
    check_fresh(x)
    if (dim := batch_dim(x.axes)) is None and (isinstance(x, PerSample) or is_ragged(*x.axes)):
        count = sample_count([x])
        fits = (1, count) if current_pass().may_guess_the_batch_dim else (1,)
        rows = [d for d, n in enumerate(x.shape) if n in fits and not x.axes[d]]
        if not is_ragged(*x.axes):  # it keeps its layout, so the caller will look in dim 0
            rows = [d for d in rows if d == 0]
        if not rows:
            raise UnsupportedOperation("an output varies by sample, but has no batch dim")
        x = with_batch(x, dim := rows[0], axis_of(BatchSize(count)))
    if dim is None or not is_ragged(*x.axes):
        return x.view_as(x), {}
    if len(x.axes[dim]) > 1:
        raise UnsupportedOperation("a ragged output has the batch merged with another dim")
    x = in_order(x, set(range(x.dim())) - {dim})
    data, axes = filled(x, 0).movedim(dim, 0), [axis for d, axis in enumerate(x.axes) if d != dim]
    return data, {d - len(axes): size_of(axis) for d, axis in enumerate(axes) if axis}

"""Join the outputs of a module that ran alone. Trials show which dims are the batch, or ragged."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from .axes import Axis, axis_of, batch_dim, has_batch, is_padded, is_ragged, replaced
from .dispatch import untracked
from .extent import BatchSize, Extent
from .forward_pass import current_pass
from .samples import join, own_size
from .split_call import SplitCall
from .table import Call, Func, UnsupportedOperation
from .tensor import Apart
from .torch_private import write_count
from .views import as_view_of, shares_memory


def rejoined(split: SplitCall, place: int, results: Sequence[Any], is_root: bool) -> Any:
    """`results` has each sample's value at one `place` of the module's output."""
    first = results[0]
    if not isinstance(first, Tensor):
        return join(results) if isinstance(first, int | float | str | None) else list(results)
    if split.count > 1 and all(result is first for result in results):
        return first

    like = _ragged_axes(split, place, first)
    dim, is_new = _batch_dim(split, place, results)
    if dim is None and first.dim() == 0:
        raise UnsupportedOperation("its output is a scalar, which can't be joined by sample")
    if dim is None and is_root:  # the caller gets them stacked
        dim, is_new = 0, True
    if dim is not None and is_new:
        results = [result.unsqueeze(dim) for result in results]
        like.insert(dim, ())
    if dim is not None:
        like[dim] = _fitting_axis(split, results, dim)

    with untracked():
        joined = join(results, like)
        for x in split.tensors:
            if shares_memory(first, split.own[id(x)][0]) and not write_count(first):
                as_view_of(x, joined)
    if type(joined) is Apart and has_batch(*split.axes):
        current_pass().may_know_batch_size = False  # so that none of its dims passes for the batch
    return joined


def _batch_dim(split: SplitCall, place: int, results: Sequence[Tensor]) -> tuple[int | None, bool]:
    """Where an output has its batch dim, and whether a batch of one has it squeezed away."""
    if not has_batch(*split.axes):
        return None, False
    first = results[0]
    if (key := _key("batch dim", split, place, first)) not in split.learned:
        rows = next(n for n in count(2) if n not in first.shape)
        call = split.batch_of(0, split.reading, [0] * rows)
        split.learned[key] = _dims_that_change(split, call, place, first)
    dims, is_new = split.learned[key]
    if is_new:
        return dims[0], True
    # A module that takes no batch, or ignores it, may still keep a dim for its batch of one.
    dims = range(first.dim()) if dims is None else dims or [0]
    return next((dim for dim in dims if _fitting_axis(split, results, dim)), None), False


def _fitting_axis(split: SplitCall, results: Sequence[Tensor], dim: int) -> Axis:
    """The batch, by itself or merged as in an input, if that gives each result its size."""
    for axis in (*filter(has_batch, split.axes), axis_of(BatchSize(split.count))):
        if all(r.shape[dim : dim + 1] == (own_size(axis, i),) for i, r in enumerate(results)):
            return axis
    return ()


def _ragged_axes(split: SplitCall, place: int, first: Tensor) -> list[Axis]:
    """If all samples happen to have one size, only a trial shows which dims follow it."""
    like: list[Axis] = [()] * first.dim()
    if is_padded(*split.axes) or not is_ragged(*split.axes):
        return like
    if (key := _key("ragged dims", split, place, first)) not in split.learned:
        calls = (split.arguments(0, change=_resized(factor)) for factor in (0.5, 2))
        tries = (_dims_that_change(split, call, place, first) for call in calls)
        found = (dims for dims, is_new in tries if dims is not None and not is_new)
        split.learned[key] = next(found, [])
    return replaced(like, split.learned[key], axis_of(Extent([1])))


def _key(question: str, split: SplitCall, place: int, output: Tensor) -> tuple[Any, ...]:
    return question, place, output.dim(), *(batch_dim(x.axes) for x in split.tensors)


def _dims_that_change(
    split: SplitCall, call: Call, place: int, output: Tensor
) -> tuple[list[int] | None, bool]:
    """The dims of `output` that `call` changes, and whether it adds them. None if it fails."""
    outputs = split.trial(call) or []
    if place >= len(outputs) or not isinstance(outputs[place], Tensor):
        return None, False
    old, new = output.shape, outputs[place].shape
    if len(new) == len(old):
        return [dim for dim in range(len(old)) if new[dim] != old[dim]], False
    added = [dim for dim in range(len(new)) if new[:dim] + new[dim + 1 :] == old]
    return (added, True) if added else (None, False)


def _resized(factor: float) -> Func:
    def resized(x: Any, own: Any) -> Any:
        for dim in (d for d, axis in enumerate(getattr(x, "axes", ())) if is_ragged(axis)):
            own = torch.cat([own, own], dim).narrow(dim, 0, int(own.shape[dim] * factor))
        return int(own * factor) if type(x) is Extent else own

    return resized

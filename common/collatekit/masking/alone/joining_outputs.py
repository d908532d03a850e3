"""Join the outputs of a module that ran alone. Trials show which dims are the batch, or ragged."""

from collections.abc import Sequence
from itertools import chain, count, repeat
from typing import Any

import torch
from torch import Tensor

from ..axes import Axis, axis_of, batch_dim, has_batch, is_padded, is_ragged, replaced
from ..dispatch import untracked
from ..extent import BatchSize, Extent
from ..forward_pass import current_pass
from ..samples import join, own_size
from ..table import Call, Func, UnsupportedOperation
from ..tensor import PerSample
from ..torch_private import write_count
from ..views import as_view_of, shares_memory
from .split_call import SplitCall


def rejoined(split: SplitCall, place: int, results: Sequence[Any], is_root: bool) -> Any:
    """`results` has each sample's value at one `place` of the module's output."""
    first = results[0]
    if len({isinstance(result, Tensor) for result in results}) > 1:
        raise UnsupportedOperation("the samples' outputs differ in their structure")
    if not isinstance(first, Tensor):
        return join(results) if isinstance(first, int | float | str | None) else list(results)
    if split.count > 1 and all(result is first for result in results):
        return first

    like = _ragged_axes(split, place, first)
    dim = _batch_dim(split, place, results)
    # A scalar may be a squeezed score. But a loss over the batch can't be made from the samples'.
    if first.dim() == 0 and not (is_root and any(_growth_in_a_batch(split, place, first))):
        raise UnsupportedOperation("its output is a scalar, which can't be joined by sample")
    if dim is None and is_root:  # the caller gets them stacked
        results, like, dim = [result[None] for result in results], [(), *like], 0
    if dim is not None:
        like[dim] = _fitting_axis(split, results, dim)

    with untracked():
        joined = join(results, like)
        for x in split.tensors:
            if shares_memory(first, split.own[id(x)][0]) and not write_count(first):
                as_view_of(x, joined)
    if type(joined) is PerSample and has_batch(*split.axes):
        current_pass().has_lost_the_batch_dim = True
    return joined


def _batch_dim(split: SplitCall, place: int, results: Sequence[Tensor]) -> int | None:
    """The dim of an output that grows with the batch, if there is one."""
    if not has_batch(*split.axes):
        return None
    fitting = [dim for dim in range(results[0].dim()) if _fitting_axis(split, results, dim)]
    if not fitting:
        return None
    growth = _growth_in_a_batch(split, place, results[0])
    if len(growth) == results[0].dim() and any(growth):
        return next((dim for dim in fitting if growth[dim]), None)
    # A module that takes no batch, or ignores it, may still keep a dim for its batch of one.
    is_ragged_output = len({result.shape for result in results}) > 1
    return fitting[0] if fitting[0] == 0 or is_ragged_output else None


def _growth_in_a_batch(split: SplitCall, place: int, output: Tensor) -> list[bool]:
    """Whether each dim of the output grows with the batch. Empty if the module takes no batch."""
    if (key := _key("batch dim", split, place, output)) not in split.learned:
        rows = next(n for n in count(2) if n not in output.shape)
        shape = _shape_on_trial(split, split.batch_of(0, split.reading, [0] * rows), place)
        alone = chain(output.shape, repeat(1))  # a squeeze may have taken dims of 1 away
        growth = [size == rows * own for size, own in zip(shape or [], alone, strict=False)]
        split.learned[key] = growth
    return split.learned[key]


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
        shapes = (_shape_on_trial(split, call, place) for call in calls)
        shape = next((s for s in shapes if s is not None and len(s) == first.dim()), first.shape)
        split.learned[key] = [dim for dim, size in enumerate(shape) if size != first.shape[dim]]
    return replaced(like, split.learned[key], axis_of(Extent([1])))


def _key(question: str, split: SplitCall, place: int, output: Tensor) -> tuple[Any, ...]:
    return question, place, output.dim(), *(batch_dim(x.axes) for x in split.tensors)


def _shape_on_trial(split: SplitCall, call: Call, place: int) -> list[int] | None:
    outputs = split.trial(call) or []
    has_tensor = place < len(outputs) and isinstance(outputs[place], Tensor)
    return list(outputs[place].shape) if has_tensor else None


def _resized(factor: float) -> Func:
    def resized(x: Any, own: Any) -> Any:
        for dim in (d for d, axis in enumerate(getattr(x, "axes", ())) if is_ragged(axis)):
            own = torch.cat([own, own], dim).narrow(dim, 0, int(own.shape[dim] * factor))
        return int(own * factor) if type(x) is Extent else own

    return resized

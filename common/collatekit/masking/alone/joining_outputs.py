"""Make one batch of the outputs that a module gave for each sample alone.

The shapes don't always show how. An LSTM's state of [1, 1, H] has two dims that could be the batch.
If all samples happen to be 5 long, an output of [1, 5, 5] has two dims that could be the length.
So the module is run on trial, once, to see which dims follow its input:

    the input                     the output    so
    one sample, [1, 5, D]         [1, 5, 5]
    two rows of it, [2, 5, D]     [2, 5, 5]     dim 0 is the batch
    half of it, [1, 2, D]         [1, 2, 5]     dim 1 is ragged
"""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._core.nested import leaves, mapped
from ..axes import Axis, axis_of, batch_dim, has_batch, is_padded, is_ragged, replaced
from ..dispatch import untracked
from ..extent import BatchSize, Extent
from ..forward_pass import current_pass
from ..samples import join, own_size
from ..table import Call, UnsupportedOperation
from ..tensor import PerSample
from ..torch_private import write_count
from ..views import as_view_of, shares_memory
from .split_call import SplitCall

_STRUCTURES_DIFFER = "the samples' outputs differ in their structure"


def join_outputs(split: SplitCall, outputs: list[Any], is_root: bool) -> Any:
    """One output of the same structure, with each leaf joined over the samples."""
    leaves_by_sample = [leaves(output) for output in outputs]
    if len({len(values) for values in leaves_by_sample}) > 1:
        raise UnsupportedOperation(_STRUCTURES_DIFFER)
    joined = []
    for leaf, results in enumerate(zip(*leaves_by_sample, strict=True)):
        joined.append(_join_leaf(split, leaf, results, is_root))
    in_order = iter(joined)
    return mapped(outputs[0], lambda _: next(in_order))


def _join_leaf(split: SplitCall, leaf: int, results: Sequence[Any], is_root: bool) -> Any:
    """`results` has each sample's value of the output's leaf number `leaf`."""
    first = results[0]
    if any(isinstance(result, Tensor) != isinstance(first, Tensor) for result in results):
        raise UnsupportedOperation(_STRUCTURES_DIFFER)
    if isinstance(first, int | float | str | None):
        return join(results)
    if not isinstance(first, Tensor):
        return list(results)
    if split.batch_size > 1 and all(result is first for result in results):  # such as a buffer
        return first
    return _join_tensors(split, leaf, results, is_root)


def _join_tensors(split: SplitCall, leaf: int, results: Sequence[Tensor], is_root: bool) -> Tensor:
    first = results[0]
    axes = _ragged_axes(split, leaf, first)
    dim = _find_batch_dim(split, leaf, results)
    if first.dim() == 0:
        # A loss over the batch can't be made from the samples' losses. Scores can be stacked.
        is_squeezed_score = is_root and any(_grows_with_the_batch(split, leaf, first))
        if not is_squeezed_score:
            raise UnsupportedOperation("its output is a scalar, which can't be joined by sample")
    if dim is None and is_root:  # the user gets them stacked
        results = [result[None] for result in results]
        axes = [(), *axes]
        dim = 0
    if dim is not None:
        axes[dim] = _batch_axis(split, results, dim)

    with untracked():
        joined = join(results, axes)
        for x in split.tensors:
            is_view = shares_memory(first, split.samples[id(x)][0])
            if is_view and not write_count(first):
                as_view_of(x, joined)
    if type(joined) is PerSample and has_batch(*split.axes):
        current_pass().has_lost_the_batch_dim = True
    return joined


def _find_batch_dim(split: SplitCall, leaf: int, results: Sequence[Tensor]) -> int | None:
    """The dim of an output that holds the batch, if there is one."""
    if not has_batch(*split.axes):
        return None
    first = results[0]
    candidates = [dim for dim in range(first.dim()) if _batch_axis(split, results, dim)]
    if not candidates:
        return None
    grows = _grows_with_the_batch(split, leaf, first)
    if len(grows) == first.dim() and any(grows):
        return next((dim for dim in candidates if grows[dim]), None)

    # A module that takes no batch, or ignores it, may still keep a dim for its batch of one.
    shapes_differ = any(result.shape != first.shape for result in results)
    if candidates[0] == 0 or shapes_differ:
        return candidates[0]
    return None


def _batch_axis(split: SplitCall, results: Sequence[Tensor], dim: int) -> Axis:
    """An axis that holds the batch and gives each result its size in `dim`, or else ().

    The batch may be merged with another dim, as it is in an input.
    """
    input_axes = [axis for axis in split.axes if has_batch(axis)]
    sizes = [result.shape[dim] if dim < result.dim() else None for result in results]
    for axis in [*input_axes, axis_of(BatchSize(split.batch_size))]:
        if all(size == own_size(axis, index) for index, size in enumerate(sizes)):
            return axis
    return ()


def _grows_with_the_batch(split: SplitCall, leaf: int, output: Tensor) -> list[bool]:
    """For each dim of a batch's output, whether it grows. Empty if the module takes no batch."""
    key = _learned_key("batch dim", split, leaf, output)
    if key not in split.learned:
        # A number of rows that can't be mistaken for one of the output's sizes.
        rows = next(n for n in itertools.count(2) if n not in output.shape)
        call = split.unpadded_batch_call(0, split.batch_dims, shifts=[0] * rows)
        batch_shape = _shape_in_a_trial(split, call, leaf) or []
        # For one sample, a squeeze may have taken dims of 1 away.
        sample_shape = [*output.shape] + [1] * (len(batch_shape) - output.dim())
        split.learned[key] = [size == rows * sample_shape[d] for d, size in enumerate(batch_shape)]
    return split.learned[key]


def _ragged_axes(split: SplitCall, leaf: int, output: Tensor) -> list[Axis]:
    """Axes that tell `join` which dims are ragged, where the results' shapes can't show it."""
    axes: list[Axis] = [()] * output.dim()
    has_equal_sizes_by_chance = is_ragged(*split.axes) and not is_padded(*split.axes)
    if not has_equal_sizes_by_chance:
        return axes
    key = _learned_key("ragged dims", split, leaf, output)
    if key not in split.learned:
        split.learned[key] = _dims_that_follow_the_size(split, leaf, output)
    any_ragged_axis = axis_of(Extent([1]))  # `join` takes the sizes from the results
    return replaced(axes, split.learned[key], any_ragged_axis)


def _dims_that_follow_the_size(split: SplitCall, leaf: int, output: Tensor) -> list[int]:
    for factor in (0.5, 2):  # half a sample may be too short for the module
        call = split.sample_call(0, transform=partial(_resized, factor=factor))
        shape = _shape_in_a_trial(split, call, leaf)
        if shape is not None and len(shape) == output.dim():
            return [dim for dim, size in enumerate(shape) if size != output.shape[dim]]
    return []


def _resized(tracked: Any, part: Any, factor: float) -> Any:
    """A sample's `part` of a tracked argument, with each ragged size times a `factor` up to 2."""
    if type(tracked) is Extent:
        return int(part * factor)
    for dim, axis in enumerate(tracked.axes):
        if is_ragged(axis):
            size = int(part.shape[dim] * factor)
            part = torch.cat([part, part], dim).narrow(dim, 0, size)
    return part


def _shape_in_a_trial(split: SplitCall, call: Call, leaf: int) -> list[int] | None:
    outputs = split.trial(call)
    if outputs is None or leaf >= len(outputs) or not isinstance(outputs[leaf], Tensor):
        return None
    return list(outputs[leaf].shape)


def _learned_key(question: str, split: SplitCall, leaf: int, output: Tensor) -> tuple[Any, ...]:
    """An answer holds for as long as the inputs have their batch in the same dims."""
    input_batch_dims = [batch_dim(x.axes) for x in split.tensors]
    return (question, leaf, output.dim(), *input_batch_dims)

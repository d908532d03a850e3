"""Line up the dims of several tensors, as broadcasting and matrix products do."""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache

from torch import Tensor

from .axes import Axis, axis_of, has_batch, is_padded, is_ragged, size_of
from .dispatch import apply
from .extent import for_all
from .samples import with_batch
from .table import UnsupportedOperation
from .tensor import PerSample, axes_of, regrouped
from .torch_private import in_backward_pass

# Dims with one label meet. Negative ints label the dims that broadcast from the right.
Labels = tuple[Hashable, ...]
Operand = tuple[Labels, tuple[Axis, ...], tuple[int, ...]]


def from_right(count: int, *last: Hashable) -> Labels:
    return (*range(-count, -len(last)), *last)


def broadcast(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Axis]]:
    if len(tensors) == 1:
        return tensors, axes_of(tensors[0])
    tensors, axes = line_up(tensors, [from_right(x.dim()) for x in tensors])
    return tensors, [axes[label] for label in from_right(len(axes))]


def line_up(
    tensors: Sequence[Tensor], labels: Sequence[Labels]
) -> tuple[Sequence[Tensor], dict[Hashable, Axis]]:
    """The tensors, such that their real positions meet as they do alone, and each label's axis."""
    operands = tuple(zip(labels, map(axes_of, tensors), (x.shape for x in tensors), strict=True))
    # A hand-written backward meets gradients that are padded but not tracked.
    axes, moves = _plan(operands, in_backward_pass())
    if not moves and PerSample not in map(type, tensors):
        return tensors, axes
    result = []
    for index, (x, names) in enumerate(zip(tensors, labels, strict=True)):
        to_move = [label for operand, label in moves if operand == index]
        if (to_move or isinstance(x, PerSample)) and not has_batch(*axes_of(x)):
            x, names = _batched(x, names, axes)
        for label in to_move:
            x = regrouped(x, names.index(label), axes[label])
        result.append(x)
    return result, axes


def _batched(x: Tensor, names: Labels, axes: dict[Hashable, Axis]) -> tuple[Tensor, Labels]:
    """`x` with the batch in the dim that lines up with it, which it may have to be given first."""
    batch = next((label for label, axis in axes.items() if has_batch(axis)), None)
    if batch not in names:
        if not isinstance(batch, int) or len(names) >= -batch:
            raise UnsupportedOperation("needs a tensor for each sample, and has no batch dim")
        while len(names) < -batch:
            x, names = apply(Tensor.unsqueeze, x, 0), from_right(len(names) + 1, *names)
    return with_batch(x, names.index(batch), axes[batch]), names


@lru_cache(maxsize=256)
def _plan(
    operands: tuple[Operand, ...], lenient: bool
) -> tuple[dict[Hashable, Axis], list[tuple[int, Hashable]]]:
    dims = [
        (index, *dim)
        for index, operand in enumerate(operands)
        for dim in zip(*operand, strict=True)
    ]
    ranked = sorted(dims, key=lambda dim: (*_rank(*dim[2:]), -dim[0]))
    axes = {label: axis for _, label, axis, _ in ranked}

    moves = []
    for index, label, axis, width in dims:
        wanted = axes[label]
        if axis == wanted or (width == 1 and not is_padded(axis)) or (lenient and not axis):
            continue
        if not is_padded(wanted):
            if has_batch(axis) and has_batch(wanted) and _order(axis) != _order(wanted):
                raise UnsupportedOperation("meets dims that have the batch in different orders")
            continue
        size = size_of(axis) if axis else width
        if not for_all(size == size_of(wanted)) or has_batch(axis, wanted):
            hint = "" if axis else ". If that is a padded mask or label, give it as a Padded"
            raise UnsupportedOperation(f"meets the sizes {size_of(wanted)!r} and {size!r}{hint}")
        moves.append((index, label))

    batch = [label for label, axis in axes.items() if has_batch(axis)]
    if len(batch) > 1:  # one that comes from a pooled tensor is as good as a table's rows
        ragged = [(label, axis) for i, label, axis, _ in dims if is_ragged(*operands[i][1])]
        kept = list(dict.fromkeys(label for label, axis in ragged if has_batch(axis)))
        is_alone = all(part.width == 1 for k in batch for part in axes[k] if part.is_batch)
        if not kept or (len(kept) > 1 and not is_alone):
            raise UnsupportedOperation("broadcasts the batch dim against another dim")
        for label in set(batch) - {kept[0]}:
            axes[label] = axis_of(size_of(axes[label])) if is_ragged(axes[label]) else ()
    return axes, moves


def _rank(axis: Axis, width: int) -> tuple[bool, ...]:
    """The dim that says most decides."""
    return width != 1, is_padded(axis), has_batch(axis), bool(axis)


def _order(axis: Axis) -> Hashable:
    """How often the batch is repeated along the dim, and how it is sorted."""
    index = [part.is_batch for part in axis].index(True)
    if axis[index].width == 1:  # one sample has no order
        return 1, ()
    return math.prod(part.width for part in axis[:index]), axis[index].order

"""Line up the dims of several tensors, as broadcasting and matrix products do.

The caller gives each dim a label, as in an einsum, and dims with one label meet. Of those, the dim
that says most decides the label's axis. The others must have the same size in every sample.
"""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from .axes import (
    Axes,
    Axis,
    axis_of,
    batch_dim,
    has_batch,
    is_padded,
    is_ragged,
    padded_width,
    real_mask,
    size_of,
)
from .dispatch import apply
from .extent import for_all
from .samples import with_batch
from .symbolic_sizes import is_tracing
from .table import UnsupportedOperation
from .tensor import PerSample, axes_of, filled, regrouped, with_axes
from .torch_private import in_backward_pass

Labels = tuple[Hashable, ...]  # negative ints label the dims that broadcast from the right
Operand = tuple[Labels, tuple[Axis, ...], tuple[int, ...]]  # its labels, axes and padded shape


class _Dim(NamedTuple):
    operand: int
    label: Hashable
    axis: Axis
    width: int


class _Plan(NamedTuple):
    axes: dict[Hashable, Axis]
    to_regroup: list[_Dim]  # the right sizes, but with the padding in other places
    untracked: list[_Dim]  # plain dims that meet padded ones, as only those of a mask may


def from_right(count: int, *last: Hashable) -> Labels:
    """Labels for `count` dims that end in `last`: from_right(3, "row") is (-3, -2, "row")."""
    return (*range(-count, -len(last)), *last)


def broadcast(tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Axis]]:
    """`line_up` for a pointwise operation. It gives the tensors, and the axes of the result."""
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
    axes, to_regroup, untracked = _plan(operands, allow_untracked=in_backward_pass())
    if not (to_regroup or untracked or PerSample in map(type, tensors)):
        return tensors, axes

    result = []
    for index, (x, names) in enumerate(zip(tensors, labels, strict=True)):
        if any(dim.operand == index for dim in untracked):
            x = as_padding_mask(x, [axes[name] for name in names])
        moved = [dim.label for dim in to_regroup if dim.operand == index]
        if (moved or isinstance(x, PerSample)) and not has_batch(*axes_of(x)):
            x, names = _with_batch_dim(x, names, axes)
        for label in moved:
            x = regrouped(x, names.index(label), axes[label])
        result.append(x)
    return result, axes


def as_padding_mask(x: Tensor, meets: Axes) -> Tensor:
    """Track a plain mask of the padding, such as `arange(lengths.max()) < lengths[:, None]`.

    Any other plain tensor is refused where it `meets` a padded dim, since nothing says what it
    would be for a sample alone. Only the values tell the two apart, so they are read.
    """
    own = axes_of(x)
    axes = [axis if width != 1 else () for axis, width in zip(meets, x.shape, strict=True)]
    if not _marks_the_padding(x, axes):
        dim = next(d for d, axis in enumerate(axes) if is_padded(axis) and not own[d])
        raise UnsupportedOperation(
            f"meets the sizes {size_of(axes[dim])!r} and {x.shape[dim]}. If that is a padded mask "
            "or label, give it as a Padded"
        )
    mask = with_axes(x.view_as(x), axes)
    return filled(mask, 0) if x.is_floating_point() else mask  # an additive one may hold -inf


def _marks_the_padding(x: Tensor, axes: Axes) -> bool:
    """Whether `x` has one value at all real positions, and nowhere else."""
    if is_tracing() or x.is_meta or x.requires_grad or isinstance(x, PerSample):
        return False
    if batch_dim(axes) is None or any(len(axis) > 1 and is_ragged(axis) for axis in axes):
        return False
    widths = map(padded_width, axes)
    if any(axis and own != width for axis, own, width in zip(axes, x.shape, widths, strict=True)):
        return False
    has_first_value = x == x[(0,) * x.dim()]
    return bool((has_first_value == real_mask(axes, device=x.device)).all())


def _with_batch_dim(x: Tensor, names: Labels, axes: dict[Hashable, Axis]) -> tuple[Tensor, Labels]:
    """`x` with the batch in the dim that lines up with it, which it may have to be given first."""
    batch = next((label for label, axis in axes.items() if has_batch(axis)), None)
    if batch not in names:
        if not isinstance(batch, int) or len(names) >= -batch:
            raise UnsupportedOperation("needs a tensor for each sample, and has no batch dim")
        while len(names) < -batch:
            x = apply(Tensor.unsqueeze, x, 0)
            names = from_right(len(names) + 1, *names)
    return with_batch(x, names.index(batch), axes[batch]), names


@lru_cache(maxsize=256)
def _plan(operands: tuple[Operand, ...], allow_untracked: bool) -> _Plan:
    """What `line_up` has to do. It depends on no values, so most layers reuse an earlier plan."""
    dims = [
        _Dim(index, *dim)
        for index, operand in enumerate(operands)
        for dim in zip(*operand, strict=True)
    ]
    plan = _Plan({dim.label: dim.axis for dim in sorted(dims, key=_how_much_it_says)}, [], [])
    for dim in dims:
        axis, wanted = dim.axis, plan.axes[dim.label]
        is_broadcast = dim.width == 1 and not is_padded(axis)
        if axis == wanted or is_broadcast or (allow_untracked and not axis):
            continue
        if not is_padded(wanted):
            if has_batch(axis) and has_batch(wanted) and _order(axis) != _order(wanted):
                raise UnsupportedOperation("meets dims that have the batch in different orders")
            continue
        size = size_of(axis) if axis else dim.width
        if for_all(size == size_of(wanted)) and not has_batch(axis, wanted):
            plan.to_regroup.append(dim)
        elif axis:
            raise UnsupportedOperation(f"meets the sizes {size_of(wanted)!r} and {size!r}")
        else:
            plan.untracked.append(dim)

    if sum(map(has_batch, plan.axes.values())) > 1:
        _keep_one_batch(plan.axes, [dim for dim in dims if is_ragged(*operands[dim.operand][1])])
    return plan


def _keep_one_batch(axes: dict[Hashable, Axis], of_ragged_tensors: list[_Dim]) -> None:
    """The batch is in several labels. That of a pooled tensor is as good as a table's rows."""
    batches = [label for label, axis in axes.items() if has_batch(axis)]
    needed = list(dict.fromkeys(dim.label for dim in of_ragged_tensors if has_batch(dim.axis)))
    is_one_sample = all(p.width == 1 for label in batches for p in axes[label] if p.is_batch)
    if not needed or (len(needed) > 1 and not is_one_sample):
        raise UnsupportedOperation("broadcasts the batch dim against another dim")
    for label in set(batches) - {needed[0]}:
        axes[label] = axis_of(size_of(axes[label])) if is_ragged(axes[label]) else ()


def _how_much_it_says(dim: _Dim) -> tuple[int, ...]:
    """A key for sorting. Between equals, the earlier operand counts for more."""
    return dim.width != 1, is_padded(dim.axis), has_batch(dim.axis), bool(dim.axis), -dim.operand


def _order(axis: Axis) -> Hashable:
    """How often the batch is repeated along the dim, and how it is sorted."""
    index = [part.is_batch for part in axis].index(True)
    if axis[index].width == 1:  # one sample has no order
        return 1, ()
    return padded_width(axis[:index]), axis[index].order

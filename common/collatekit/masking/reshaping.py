"""The axes after a reshape: the parts stay in order, and are dealt out to the new dims."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from .axes import Axes, Axis, Part, axis_of, has_batch, is_ragged, size_of, width_of
from .extent import BatchSize, Extent, for_all, varies
from .table import UnsupportedOperation


@lru_cache(maxsize=256)  # most layers repeat an earlier one's arithmetic
def reshaped(before: Axes, shape: Sequence[int], wanted: Axes) -> tuple[Axes, list[int], bool]:
    """The new axes and widths, and whether the padding can stay where it is."""
    parts = [part for axis, n in zip(before, shape, strict=True) for part in axis or [Part(n)]]
    sizes, total = [part.size for [part] in wanted], math.prod(part.size for part in parts)
    problem = (
        f"of {[size_of(a) if a else n for a, n in zip(before, shape, strict=True)]} to {sizes}"
    )
    if (Part(-1),) in wanted and (
        inferred := _divided(total, known := -math.prod(sizes))
    ) is not None:
        is_fixed = type(known) is Extent or type(total) is not Extent
        sizes[wanted.index((Part(-1),))] = inferred if is_fixed else total // known
    if not for_all(total == math.prod(sizes)) or min(map(width_of, sizes), default=0) < 0:
        raise UnsupportedOperation(f"{problem} doesn't fit every sample")

    axes = _deal(_runs(parts, merge_padded=False), sizes, is_direct=True)
    is_direct = axes is not None
    axes = axes if is_direct else _deal(_runs(parts, merge_padded=True), sizes, is_direct=False)
    if axes is None or (wanted[:1] == ((Part(1),),) and _hides_the_batch(before, axes)):
        raise UnsupportedOperation(f"{problem} doesn't keep each sample in its row")
    if not has_batch(*axes) and (dim := _place_of_one_sample(parts, sizes)) is not None:
        axes[dim] = (Part(1, is_batch=True),)
    widths = [math.prod(part.width for part in axis) for axis in axes]
    return [axis if has_batch(axis) or is_ragged(axis) else () for axis in axes], widths, is_direct


def _hides_the_batch(before: Axes, after: Axes) -> bool:
    """In `view(1, -1)`, the 1 was meant for the batch."""
    return has_batch(*before[:1]) and any(has_batch(axis) and is_ragged(axis) for axis in after)


def _place_of_one_sample(parts: Sequence[Part], sizes: Sequence[Any]) -> int | None:
    """A batch of one fits anywhere. If no dim is left for it, it can go: there is no padding."""
    if named := [dim for dim, size in enumerate(sizes) if type(size) is BatchSize and size == 1]:
        return named[0]
    if (batch := Part(1, is_batch=True)) not in parts:
        return None
    before = math.prod(part.width for part in parts[: parts.index(batch)])
    ones = [dim for dim, size in enumerate(sizes) if type(size) is int and size == 1]
    if len(ones) <= parts.count(Part(1)):  # they may be the dims of size 1 that it had before
        return None
    return next((dim for dim in ones if math.prod(map(width_of, sizes[:dim])) == before), None)


def _divided(a: Any, b: Any) -> Any:
    """`a / b` if that is whole for each sample, and as an int if they agree. Else None."""
    quotient = width_of(a) // width_of(b) if width_of(b) else 1
    if for_all(a == b * quotient):
        return quotient
    return a // b if for_all(b > 0) and for_all(a % b == 0) else None


def _part(size: Any) -> Part:
    return axis_of(size)[0] if varies(size) else Part(int(size))


def _runs(parts: Sequence[Part], merge_padded: bool) -> list[Part]:
    """Each part merged into the one before it, if that puts no padding between real positions."""
    runs: list[Part] = []
    for part in parts:
        if part.width == 1 and not part.is_padded:
            continue
        if part.is_batch:
            runs.append(part)
        elif runs and not runs[-1].is_batch and (merge_padded or not part.is_padded):
            runs[-1] = _part(runs[-1].size * part.size)
        else:
            runs.append(_part(part.size))
    return runs


def _deal(parts: list[Part], sizes: Sequence[Any], is_direct: bool) -> list[Axis] | None:
    axes = []
    for size in sizes:
        axis, missing = [], size
        while not for_all(missing == 1):
            if not parts:
                return None
            if (quotient := _divided(missing, parts[0].size)) is not None:
                axis.append(parts.pop(0))
                missing = quotient
                continue
            rest = _divided(parts[0].size, missing)
            if rest is None or parts[0].is_batch or (is_direct and varies(rest)):
                return None
            axis.append(_part(missing))
            parts[0], missing = _part(rest), 1
        is_batch = len(axis) == 1 and axis[0].is_batch
        if type(size) is Extent and not (is_batch or is_ragged(tuple(axis))):  # equal, this time
            last = axis.pop().width if axis and not axis[-1].is_batch else 1
            axis += axis_of(size.map(lambda _, n=last: n))  # type: ignore[misc]
        axes.append(tuple(axis))
    return None if parts else axes

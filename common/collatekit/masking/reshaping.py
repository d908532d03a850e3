"""The axes after a reshape: the parts stay in order, and are dealt out to the new dims.

    before   (batch) (L) (64)
    wanted   [B * L, 8, 8]
    after    (batch, L) (8) (8)

Usually the padded tensor can then be reshaped as it is, which is called *direct*. It can't if a
ragged size becomes the inner one, as in [B, L, D] to [B, D, L].
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from .axes import Axes, Axis, Part, axis_of, has_batch, is_ragged, padded_width, size_of, width_of
from .extent import BatchSize, Extent, for_all, varies
from .table import UnsupportedOperation

_INFERRED = (Part(-1),)
_ONE = (Part(1),)
_BATCH_OF_ONE = Part(1, is_batch=True)


@lru_cache(maxsize=256)  # most layers repeat an earlier one's arithmetic
def reshaped(before: Axes, shape: Sequence[int], wanted: Axes) -> tuple[Axes, list[int], bool]:
    """The new axes, the new padded shape, and whether the reshape is direct.

    `wanted` has one part for each new size, since an `Extent` can't be a cache's key.
    """
    full_axes = [axis or (Part(width),) for axis, width in zip(before, shape, strict=True)]
    parts = [part for axis in full_axes for part in axis]
    total = math.prod(part.size for part in parts)
    sizes = [part.size for [part] in wanted]
    problem = f"of {list(map(size_of, full_axes))} to {sizes}"
    if _INFERRED in wanted:
        sizes[wanted.index(_INFERRED)] = _inferred_size(total, known=-math.prod(sizes))
    if not for_all(total == math.prod(sizes)) or min(map(width_of, sizes), default=0) < 0:
        raise UnsupportedOperation(f"{problem} doesn't fit every sample")

    axes = _deal_out(_merge_neighbours(parts, padded_too=False), sizes, is_direct=True)
    is_direct = axes is not None
    if not is_direct:
        axes = _deal_out(_merge_neighbours(parts, padded_too=True), sizes, is_direct=False)
    if axes is None or _hides_the_batch(before, wanted, axes):
        raise UnsupportedOperation(f"{problem} doesn't keep each sample in its row")

    if not has_batch(*axes):
        dim = _dim_for_batch_of_one(parts, sizes)
        if dim is not None:
            axes[dim] = (_BATCH_OF_ONE,)
    widths = list(map(padded_width, axes))
    return [axis if has_batch(axis) or is_ragged(axis) else () for axis in axes], widths, is_direct


def _inferred_size(total: Any, known: Any) -> Any:
    """What -1 stands for. It stays -1 if no size fits."""
    quotient = _exact_quotient(total, known)
    if quotient is None:
        return -1
    if type(total) is Extent and type(known) is not Extent:  # ragged, even if the samples agree
        return total // known
    return quotient


def _hides_the_batch(before: Axes, wanted: Axes, after: Axes) -> bool:
    """In `x.view(1, -1)`, the 1 was meant for the batch, unless that was merged already."""
    if wanted[:1] != (_ONE,) or not has_batch(*before[:1]) or len(before[0]) > 1:
        return False
    return any(has_batch(axis) and is_ragged(axis) for axis in after)


def _dim_for_batch_of_one(parts: Sequence[Part], sizes: Sequence[Any]) -> int | None:
    """A batch of one fits anywhere. If no dim is left for it, it can go: there is no padding."""
    for dim, size in enumerate(sizes):
        if type(size) is BatchSize and size == 1:
            return dim
    if _BATCH_OF_ONE not in parts:
        return None
    ones = [dim for dim, size in enumerate(sizes) if type(size) is int and size == 1]
    if len(ones) <= parts.count(Part(1)):  # they may be the dims of size 1 that it had before
        return None
    ahead = math.prod(part.width for part in parts[: parts.index(_BATCH_OF_ONE)])
    return next((dim for dim in ones if math.prod(map(width_of, sizes[:dim])) == ahead), None)


def _exact_quotient(a: Any, b: Any) -> Any:
    """`a / b` if that is whole for each sample, and as an int if they agree. Otherwise None."""
    shared = width_of(a) // width_of(b) if width_of(b) else 1
    if for_all(a == b * shared):
        return shared
    if for_all(b > 0) and for_all(a % b == 0):
        return a // b
    return None


def _part_of(size: Any) -> Part:
    return axis_of(size)[0] if varies(size) else Part(int(size))


def _merge_neighbours(parts: Sequence[Part], padded_too: bool) -> list[Part]:
    """Merge each part into the one before it, so that the new dims may cut them anywhere.

    The batch is never merged. A padded part would put padding between real positions, so it is
    merged only with `padded_too`.
    """
    merged: list[Part] = []
    for part in parts:
        if part.width == 1 and not part.is_padded:
            continue
        if part.is_batch:
            merged.append(part)
        elif merged and not merged[-1].is_batch and (padded_too or not part.is_padded):
            merged[-1] = _part_of(merged[-1].size * part.size)
        else:
            merged.append(_part_of(part.size))
    return merged


def _deal_out(parts: list[Part], sizes: Sequence[Any], is_direct: bool) -> list[Axis] | None:
    """An axis for each of `sizes`, or None if the parts can't make them up."""
    axes = []
    for size in sizes:
        axis = _take_parts(parts, size, is_direct)
        if axis is None:
            return None
        is_batch = len(axis) == 1 and axis[0].is_batch
        if type(size) is Extent and not (is_batch or is_ragged(axis)):
            axis = _as_ragged(axis, size)
        axes.append(axis)
    return None if parts else axes


def _take_parts(parts: list[Part], size: Any, is_direct: bool) -> Axis | None:
    """Take parts off the front until they make up `size`. The last one may be cut in two."""
    taken, missing = [], size
    while not for_all(missing == 1):
        if not parts:
            return None
        still_missing = _exact_quotient(missing, parts[0].size)
        if still_missing is not None:
            taken.append(parts.pop(0))
            missing = still_missing
            continue
        rest = _exact_quotient(parts[0].size, missing)
        if rest is None or parts[0].is_batch or (is_direct and varies(rest)):
            return None
        parts[0] = _part_of(rest)
        return (*taken, _part_of(missing))
    return tuple(taken)


def _as_ragged(axis: Axis, size: Extent) -> Axis:
    """For a ragged `size` on which the samples of this batch happen to agree."""
    width = 1
    if axis and not axis[-1].is_batch:
        axis, width = axis[:-1], axis[-1].width
    return axis + axis_of(size.map(lambda _: width))

"""Notice padding to a fixed width. A sample has that alone too, so no comparison can show it."""

import numpy as np

from .calls import Call, Trace, upstream
from .samples import Shapes

_MOST_ADDED = 2  # tokens that a collate function may add or cut, such as a start and an end


def padded_to_fixed_width(short: Trace, long: Trace, shapes: tuple[Shapes, Shapes]) -> Call | None:
    """An input that has one shape for both samples, and is filled up from their lengths on.

    `shapes` are those of the two samples before they are collated.
    """
    lengths = _sizes_that_differ(*shapes)
    for call in upstream(long.outputs):
        twin = short.twin_of(call)
        if call.is_learned or twin is None or twin.shape != call.shape:
            continue
        if twin.value is None or call.value is None or call.size == 0:
            continue
        for ours, theirs in zip(_extents(twin.value), _extents(call.value), strict=True):
            for own, other in lengths:
                if theirs - ours == other - own and abs(ours - own) <= _MOST_ADDED:
                    return call
    return None


def _sizes_that_differ(ours: Shapes, theirs: Shapes) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    for own, other in zip(ours, theirs, strict=False):
        pairs += zip(own, other, strict=False)
    return [(own, other) for own, other in pairs if own != other]


def _extents(x: np.ndarray) -> list[int]:
    """For each dim, the size without the value at its end, and then without that at its start."""
    extents = []
    for view in (x, np.flip(x)):
        for indices in np.nonzero(np.atleast_1d(view != view.flat[-1])):
            extents.append(int(indices.max(initial=-1)) + 1)
    return extents

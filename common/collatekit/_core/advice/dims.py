"""Tell the dims that vary by nature from the ones in which a few samples are just wrong."""

from collections import Counter
from collections.abc import Sequence
from typing import TypeVar

from ..shapes import Shape

Value = TypeVar("Value")

_COLOURS = {1, 3, 4}
_USUAL_SHARE = 0.75


def commonest(values: Sequence[Value]) -> tuple[Value, float]:
    value, count = Counter(values).most_common(1)[0]
    return value, count / len(values)


def channel_dim(shapes: Sequence[Shape]) -> int | None:
    """The dim that holds channels or features, if one looks like it. It must never be padded.

    `shapes` all have the same number of dims.
    """
    ndim = len(shapes[0])
    if ndim < 2:
        return None
    columns = list(zip(*shapes, strict=True))
    shares = [commonest(column)[1] for column in columns]
    varying = [dim for dim in range(ndim) if shares[dim] < 1]
    candidates = [0, ndim - 1] if ndim < 4 else [0, 1, ndim - 1]
    candidates = [dim for dim in candidates if not _is_a_count(columns[dim])]
    if not candidates:
        return None

    if ndim == 2:
        # Mono among stereo. With few columns, one or two rows are more likely boxes.
        long = min(columns[1]) >= 1000 or (1 in varying and min(columns[1]) > 4)
        if set(columns[0]) == {1, 2} and long:
            return 0
    else:
        colours = [dim for dim in candidates if set(columns[dim]) <= _COLOURS]
        if colours:  # three channels are likelier than a side of three pixels
            return max(
                colours,
                key=lambda dim: (dim not in varying and columns[dim][0] == 3, dim in varying, -dim),
            )
    usual = max(candidates, key=lambda dim: shares[dim])
    if usual not in varying:
        # Images of one size, of which a few have other channels.
        is_the_only = ndim == 3 and len(varying) == 1 and varying[0] in candidates
        if is_the_only and shares[varying[0]] >= _USUAL_SHARE:
            return varying[0]
        return usual
    # It varies, but far less than the others do.
    others = [shares[dim] for dim in varying if dim != usual]
    if shares[usual] >= _USUAL_SHARE > min(others, default=1):
        return usual
    return None


def _is_a_count(sizes: Sequence[int]) -> bool:
    """Mostly one, else any number: that counts objects, as in a stack of instance masks."""
    distinct = set(sizes)
    return commonest(sizes)[0] == 1 and len(distinct) > 2 and not distinct <= _COLOURS


def is_permuted(shape: Shape, channel: int, channels: int) -> bool:
    """Whether an image has the usual number of channels, but at its other end."""
    return len(shape) == 3 and shape[channel] != channels and shape[2 - channel] == channels

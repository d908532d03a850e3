"""Limits that turn a hang or an out-of-memory kill into an error."""

import math
from typing import Any

import numpy as np

from .errors import CollateError, Place
from .nested import children

MAX_DEPTH = 200  # records and lists inside each other
MAX_LIST_DIMS = 32  # lists inside each other that become one tensor

# A padded batch is refused only when it is past both.
MAX_PADDED_BYTES = 2 * 2**30
MAX_PADDED_RATIO = 10


def check_padded_size(
    shape: list[int],
    element_size: int,
    sizes: np.ndarray,
    widths: list[int],
    place: Place,
    instead: str = "use Pack()",
) -> None:
    """For a batch of `shape`, in which the real `sizes` [B, k] are padded to `widths` [k]."""
    size_in_bytes = math.prod(shape) * element_size
    if size_in_bytes <= MAX_PADDED_BYTES:
        return
    areas = sizes.astype(float).prod(1)
    if len(sizes) * math.prod(widths) > MAX_PADDED_RATIO * areas.sum():
        largest, smallest = int(areas.argmax()), int(areas.argmin())
        raise place.error(
            f"padding to {shape} would take {size_in_bytes / 2**30:,.1f} GiB, past the limit of "
            f"{MAX_PADDED_BYTES // 2**30} GiB for a batch over {MAX_PADDED_RATIO} times the size "
            "of its data.",
            f"batch similar sizes together with BucketBatchSampler, or {instead}.",
            cause=f"The sizes run from {sizes[smallest].tolist()} in {place.name(smallest)} to "
            f"{sizes[largest].tolist()} in {place.name(largest)}.",
        )


def too_deep(place: Place, position: int, limit: int = MAX_DEPTH) -> CollateError:
    return place._replace(path=place.path[:4]).error(
        f"{place.name(position)} contains itself, or is nested more than {limit} deep.",
        "in __getitem__, leave out the reference that leads back, or give the field Keep().",
    )


def check_nesting(value: Any, place: Place, position: int) -> None:
    """Refuse a value that contains itself. Parts that are merely shared are fine."""
    finished: dict[int, Any] = {}  # holds the objects, so that no id is reused

    def visit(node: Any, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise too_deep(place, position)
        parts = children(node)
        for child in () if parts is None else parts.values():  # a TensorDict has no truth value
            if not isinstance(child, str | int | float) and id(child) not in finished:
                visit(child, depth + 1)
        finished[id(node)] = node

    visit(value, 0)

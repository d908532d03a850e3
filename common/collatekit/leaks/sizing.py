"""How large a leak is. That needs the layout, so the likely ones are tried."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from .calls import Call, Trace, upstream
from .reductions import Twins


def change_in_output(root: Call, reference: Trace, mixed: Trace) -> float:
    """Relative to its size, in the last model output that `root` reaches, or else in `root`."""
    reached, size = {root}, None
    for call in upstream(reference.outputs):
        if call is not root and reached.isdisjoint(call.inputs):
            continue
        reached.add(call)
        own, twin = reference.model_outputs.get(call), mixed.twin_of(call)
        batched = mixed.model_outputs.get(twin) if twin else None
        if call is root and own is None and twin:
            own, batched = call.value, twin.value
        if own is not None and batched is not None and call.gap is not None:
            change = _change(own, batched, reference.samples, mixed.samples)
            is_same_output = size is not None and call.turn > 0  # in a later step of a loop
            change = call.gap if change is None else change
            size = max(size or 0, change) if is_same_output or call in reference.outputs else change
    return (root.gap or 0.0) if size is None else size


def change_in_reduction(twins: Twins) -> float:
    """Relative to what the real positions alone give."""
    values = [call.value for call in (twins.mixed, *twins.own)]
    if any(value is None or value.size != 1 for value in values):
        return twins.error()
    result, *own = (float(value.item()) for value in values if value is not None)
    mean, _, total = twins.expected(np.array(own))
    is_sum = twins.mixed.name == "sum" or twins.mixed.facts.get("reduction") == "sum"
    expected = float(total if is_sum else mean)
    return abs(result - expected) / (abs(expected) or 1)


def change_in_statistics(twins: Twins) -> float:
    """Of BatchNorm's mean or standard deviation, relative to the real positions' deviation."""
    moments = np.array([call.facts["moments"] for call in twins.own])  # [references, 2, C]
    mean, square = twins.expected(moments)[0]
    padded_mean, padded_square = twins.mixed.facts["moments"]
    deviation = np.sqrt((square - mean**2).clip(min=0))
    padded_deviation = np.sqrt((padded_square - padded_mean**2).clip(min=0))
    shifts = np.maximum(np.abs(padded_mean - mean), np.abs(padded_deviation - deviation))
    return float(shifts.max() / (deviation.max() or 1))


def _change(own: np.ndarray, batched: np.ndarray, copies: int, samples: int) -> float | None:
    """For the copy of the sample that moves most, in the layout that fits best."""
    if own.ndim == batched.ndim - 1:  # squeeze() took a batch dim of 1
        own = own[None]
    if own.ndim != batched.ndim or own.size == 0:
        return None
    best = None
    for dim in range(own.ndim):
        for ours, theirs in zip(_rows(own, dim, copies), _rows(batched, dim, samples), strict=True):
            if own.shape[dim] % copies == 0:
                change = max(_nearest(row, [*theirs, batched]) for row in ours)
                best = change if best is None else min(best, change)
    return None if best == np.inf and np.isfinite(batched).all() else best


def _rows(x: np.ndarray, dim: int, count: int) -> Iterator[list[np.ndarray]]:
    """The samples along `dim`: one after the other, and then interleaved."""
    yield np.array_split(x, count, dim)
    yield [x.take(range(start, x.shape[dim], count), dim) for start in range(count)]


def _nearest(own: np.ndarray, rows: list[np.ndarray]) -> float:
    changes = [np.inf]
    for row, is_left in product(rows, (False, True)):
        if all(size <= full for size, full in zip(own.shape, row.shape, strict=True)):
            corner = tuple(slice(-size, None) if is_left else slice(size) for size in own.shape)
            is_real = np.abs(own) < 1e30  # and no mask value
            with np.errstate(invalid="ignore"):
                gap = np.abs(row[corner] - own).max(where=is_real, initial=0)
            changes.append(gap / (np.abs(own).max(where=is_real, initial=0) or 1))
    return float(np.nanmin(changes))

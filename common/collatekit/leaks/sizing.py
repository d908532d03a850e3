"""How large a leak is. That needs the layout, so the likely ones are tried."""

from itertools import product

import numpy as np

from .calls import Call, Trace, upstream
from .reductions import Twins

_UNCHANGED = 1e-7  # relative
_MASK_VALUE = 1e30  # and anything larger


def change_in_output(
    root: Call, reference: Trace, mates: list[Trace], mixed: Trace
) -> float | None:
    """Relative to its size, in the last model output that `root` reaches, or else in `root`.

    None behind several BatchNorms in training. They keep the first run's statistics here, so a
    change can grow a thousandfold through a stack that would really scale it back.
    """
    reached = reference.reached_by(root)
    kept = [
        call
        for call, values in reference.model_outputs.items()
        if call in reached and values is not None and call.gap is not None
    ]
    last = max(kept, key=lambda call: call.index, default=root)
    if sum(map(_has_fixed_statistics, upstream([last]))) > 1:
        return None
    # A loop gives it once in each step, and a model may return several results.
    outputs = {
        last,
        *(call for call in kept if call.site == last.site or call in reference.outputs),
    }
    return max(_change_in(call, reference, mates, mixed) for call in outputs)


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


def _has_fixed_statistics(call: Call) -> bool:
    return "moments" in call.facts or "is_statistic" in call.facts


def _change_in(call: Call, reference: Trace, mates: list[Trace], mixed: Trace) -> float:
    """In the layout that fits best. Where none fits, the distance to the nearest values."""
    own, batched = _values_of(call, reference), _values_of(call, mixed)
    if own is None or batched is None or own.size == 0:
        return call.gap or 0.0
    twins = Twins(call, [reference, *mates], mixed)
    sizes = [twin.size for twin in twins.own]
    is_packed = len(set(sizes)) > 1 and batched.size < twins.shares @ sizes + 0.5
    changes = []
    for layout in product(range(batched.ndim), (False, True)):
        copies = _rows(call, reference, batched.ndim, *layout)
        rows = _rows(call, mixed, batched.ndim, *layout)
        if not copies:
            continue
        # A mate's row may be nearer to the sample's own result than its row is.
        theirs = [row for mate in mates for row in _rows(call, mate, batched.ndim, *layout)[:1]]
        others = [row for row in rows if all(_change(its, row) > _UNCHANGED for its in theirs)]
        places = others or rows
        if is_packed or not rows:  # then the sample is at one end of the whole
            places = [batched]
        changes.append(max(min(_change(copy, row) for row in places) for copy in copies))
    best = min(changes, default=np.inf)
    return (call.gap or 0.0) if best == np.inf and np.isfinite(batched).all() else best


def _values_of(call: Call, trace: Trace) -> np.ndarray | None:
    twin = trace.twin_of(call)
    if twin is None:
        return None
    output = trace.model_outputs.get(twin)
    return twin.value if output is None else output


def _rows(call: Call, trace: Trace, ndim: int, dim: int, interleaved: bool) -> list[np.ndarray]:
    """Each sample's part of the result, if they lie along `dim`: one after another, or in turns."""
    x, count = _values_of(call, trace), trace.samples
    if x is not None and x.ndim == ndim - 1:  # squeeze() took a batch dim of 1
        x = x[None]
    if x is None or x.ndim != ndim or x.shape[dim] % count:
        return []
    if interleaved:
        return [x.take(range(start, x.shape[dim], count), dim) for start in range(count)]
    return np.split(x, count, dim)


def _change(own: np.ndarray, row: np.ndarray) -> float:
    """Against the start of `row` or its end, whichever is nearer: it may be padded on either."""
    if own.ndim != row.ndim or any(np.greater(own.shape, row.shape)):
        return np.inf
    is_real = np.abs(own) < _MASK_VALUE
    start = row[tuple(slice(size) for size in own.shape)]
    end = row[tuple(slice(-size, None) for size in own.shape)]
    with np.errstate(invalid="ignore"):
        gaps = [np.abs(part - own).max(where=is_real, initial=0) for part in (start, end)]
    scale = np.abs(own).max(where=is_real, initial=0) or 1
    return float(np.nanmin([*gaps, np.inf]) / scale)

"""Tell augmentation from a leak. Both make a sample differ in a batch, but one is meant to."""

import numpy as np

from .calls import FLOAT32_ROUNDING, Call, Trace, upstream
from .matching import gaps
from .reductions import Twins

_BLENDS = {"add", "iadd", "lerp"}
_REORDERINGS = {"flip", "roll", "getitem", "index_select"}


def random_input(call: Call, references: list[Trace], mixed: Trace) -> Call | None:
    """An input behind `call` that differs between copies of one sample, as NumPy's draws do."""
    for source in upstream([call]):
        if source.name != "input" or not mixed.at(source.site):
            continue
        twins = Twins(source, references, mixed)
        # A packed tensor, such as the edges of graphs, has no row for each sample.
        if len(twins.own) < len(references) or twins.mixed.shape != twins.own[-1].shape:
            continue
        has_length = twins.own[0].shape != twins.own[-1].shape
        for dim in (0, 1) if has_length else (0,):
            sizes = [own.shape[dim : dim + 1] for own in twins.own]
            is_batch_dim = sizes == [(trace.samples,) for trace in references]
            if is_batch_dim and any(dim in own.facts["uneven_dims"] for own in twins.own):
                return twins.mixed
    return None


def is_mixup(twins: Twins) -> bool:
    """Whether it adds a tensor to a reordering of itself, so that copies come back unchanged."""
    if twins.mixed.name not in _BLENDS or not twins.own[-1].differs(twins.tolerance):
        return False
    return all(map(_gives_copies_back, twins.own))


def _gives_copies_back(blend: Call) -> bool:
    if len(blend.inputs) < 2 or blend.sample is None:
        return False
    first, second = map(_before_weighting, blend.inputs[:2])
    if not any(call.name in _REORDERINGS for call in first ^ second):
        return False
    for source in first & second:
        if source.sample is None or source.size != blend.size:
            continue
        if (gaps(blend.sample, np.sort(source.sample)) <= FLOAT32_ROUNDING).all():
            return True
    return False


def _before_weighting(call: Call) -> set[Call]:
    """The call, and what it is a multiple or a reordering of."""
    steps = upstream([call], lambda step: step.name in _REORDERINGS | {"mul", "rmul", "imul"})
    return {call}.union(*(step.inputs for step in steps))


def has_lengths_after(call: Call, references: list[Trace]) -> bool:
    """Whether its result, or anything made from that, has a size that differs between samples."""
    trace = next(trace for trace in references if trace.twin_of(call) is call)
    for later in trace.reached_by(call):
        twins = [reference.twin_of(later) for reference in references]
        if any(twin is None or twin.shape != later.shape for twin in twins):
            return True
    return False

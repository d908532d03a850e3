"""Faults that no comparison of values shows. Each check looks at one call that the output uses."""

import numpy as np

from . import sizing
from .calls import Call
from .facts import DIVISIONS, MAXIMA, MINIMA
from .leak import Cause, Leak
from .matching import SAME
from .reductions import Twins, input_size


def inverted_mask(twins: Twins) -> Leak | None:
    """The longest sample has no padding, so nothing is left when its real keys are masked."""
    is_on_purpose = twins.mixed.facts.get("masks_every_key")  # as when a condition is dropped
    if twins.own[-1].facts.get("masks_every_key") and not is_on_purpose:
        return Leak(twins.mixed, Cause.INVERTED_MASK)
    return None


def padded_statistics(twins: Twins) -> Leak | None:
    call = twins.own[-1]
    if "moments" in call.facts and twins.has_padding():
        return Leak(twins.mixed, Cause.STATISTICS, size=sizing.change_in_statistics(twins))
    # A hand-written BatchNorm may sum over padding that it has set to zero.
    is_by_hand = call.facts.get("is_statistic") and call.is_learned
    if is_by_hand and twins.has_padding() and twins.have_right_inputs():
        return Leak(twins.mixed, Cause.STATISTICS, size=twins.error())
    return None


def padded_count(twins: Twins) -> Leak | None:
    """A sum over the real positions, divided by more than their number."""
    if twins.mixed.name not in DIVISIONS or not twins.mixed.is_learned:
        return None
    if twins.is_in_a_loop:  # then it takes the mean over the steps
        return None
    divisor, *own = (call.facts.get("divisor") for call in (twins.mixed, *twins.own))
    if divisor is None or None in own:
        return None
    counts = np.array(own)
    if counts.min() == counts.max() or divisor < counts.max():
        return None
    if twins.add_up("numerator") and not twins.add_up("divisor"):
        size = abs(twins.shares @ counts / divisor - 1)
        return Leak(twins.mixed, Cause.PADDED_COUNT, in_loss=True, size=size)
    return None


def padding_that_could_win(twins: Twins) -> Leak | None:
    call = twins.own[-1]
    if call.name not in MAXIMA | MINIMA or not call.is_learned or not _matters(call):
        return None
    has_one_shape = len({own.shape for own in twins.own}) == 1
    if has_one_shape:
        is_over_the_length = len(set(map(input_size, twins.own))) > 1
    else:  # another length remains, as in a Chamfer distance, and its padded rows don't count
        rows = [each.facts.get("rows") for each in (twins.mixed, *twins.own)]
        widths = {None if each is None else each.shape[1] for each in rows}
        is_over_the_length = None not in widths and len(widths) > 1
    if not is_over_the_length or not twins.has_padding() or not twins.have_right_inputs():
        return None
    if any(own.differs(twins.tolerance) or "input" not in own.facts for own in twins.own):
        return None
    sign = 1 if call.name in MAXIMA else -1
    weakest = min((sign * own.facts["input"]).min() for own in twins.own)
    rivals = twins.foreign_inputs() if has_one_shape else twins.foreign_rivals()
    if (sign * rivals > weakest).any():
        return Leak(twins.mixed, Cause.COULD_WIN)
    return None


def _matters(extreme: Call) -> bool:
    """A max that only steadies a softmax cancels out, and so has no gradient."""
    if extreme.name in ("argmax", "argmin"):
        return True
    if not extreme.gradient or not extreme.inputs:
        return False
    return extreme.gradient >= SAME * (extreme.inputs[0].gradient or 0)


def padded_targets(twins: Twins) -> Leak | None:
    """Behind a leak the loss's values are wrong anyway, so its gradient has to tell."""
    counted, *own = (call.facts.get("counted") for call in (twins.mixed, *twins.own))
    if counted is None or None in own or twins.mixed.size > 1 or not twins.has_padding():
        return None
    real, everything = twins.shares @ np.array(own), input_size(twins.mixed)
    if counted > (real + everything) / 2:  # with room for gradients that happen to be zero
        return Leak(twins.mixed, cause_in_loss(twins), in_loss=True)
    return None


def cause_in_loss(twins: Twins) -> Cause:
    classes = {call.facts.get("classes") for call in twins.own}
    return Cause.PADDED_CLASSES if len(classes) > 1 else Cause.PADDING


OF_EVERY_CALL = (inverted_mask, padded_statistics, padded_count, padding_that_could_win)

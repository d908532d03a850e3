"""Look around a leak for the call that explains it best."""

from dataclasses import replace

import numpy as np

from .calls import Call, Trace, upstream
from .facts import ATTENTIONS
from .leak import Cause, Leak, Sign
from .randomness import RECURRENT
from .reductions import Twins


def origin_of_nan(starts: list[Call]) -> Call:
    """The first call that gives NaN, or else the last that passes it back as a gradient."""
    calls = upstream(starts)
    in_backward = [
        call for call in calls if any(np.isnan(source.gradient or 0) for source in call.inputs)
    ]
    return next((call for call in calls if call.has_nan), (in_backward or calls)[-1])


def past_rotary_embedding(leak: Leak, reference: Trace, mixed: Trace, tolerance: float) -> Leak:
    """Left padding turns queries and keys alike, which cancels out in the attention behind them.

    So that is to blame if its result is wrong. Or else the turned keys get out, as in a cache.
    """
    call = leak.call
    if call.name != "mul" or all(source.is_learned for source in call.inputs):
        return leak
    reached = {call}
    for later in mixed.calls[call.index + 1 :]:
        if later.place.module != call.place.module:
            break
        if reached.isdisjoint(later.inputs):
            continue
        reached.add(later)
        if later.name in ("scaled_dot_product_attention", "softmax"):
            own = reference.twin_of(later)
            if own and own.differs(tolerance):
                return replace(leak, call=later)
            return replace(leak, cause=Cause.POSITIONS)
    return leak


def with_origin(leak: Leak, references: list[Trace], mixed: Trace, tolerance: float) -> Leak:
    """Look back from a leak for the nearest call that explains why padding gets there."""
    takes_steps = leak.cause is Cause.MATES and leak.call.name in RECURRENT | ATTENTIONS
    if takes_steps and Twins(leak.call, references, mixed).runs_along_the_batch():
        return replace(leak, sign=Sign.ALONG_THE_BATCH)
    if leak.cause is not Cause.PADDING:
        return leak
    if _has_loose_mask(leak.call, references, mixed):
        leak = replace(leak, sign=Sign.LOOSE_MASK)
    for call in reversed(upstream([leak.call])):
        twins = Twins(call, references, mixed, tolerance)
        if len(twins.own) < len(references):
            continue
        if not leak.in_loss and twins.have_right_inputs() and twins.picks_other_values():
            return replace(leak, call=call)
        if (pad_id := _unexpected_pad_id(twins)) is not None:
            return replace(leak, wrong_pad_id=(call, pad_id))
        if call is not leak.call and not leak.in_loss and _moves_positions(twins):
            return replace(leak, moved_by=call)
    return leak


def _has_loose_mask(call: Call, references: list[Trace], mixed: Trace) -> bool:
    """Whether its input is multiplied by a mask that hides some of the padding, but not all."""
    products = [source for source in call.inputs if source.name in ("mul", "imul")]
    for mask in (factor for product in products for factor in product.inputs):
        if mask.is_learned or mask.value is None or set(np.unique(mask.value)) != {0, 1}:
            continue
        twins = Twins(mask, references, mixed)
        kept = [own.value.sum() for own in twins.own if own.value is not None]
        if len(kept) == len(references) and mask.value.sum() > twins.shares @ kept + 0.5:
            return True
    return False


def _moves_positions(twins: Twins) -> bool:
    """Whether the real positions end up in other places, or beside others, than without padding."""
    if twins.mixed.name == "pad":
        return any(own.facts["leading"] != twins.mixed.facts["leading"] for own in twins.own)
    return twins.mixed.name in ("flip", "roll") and twins.has_padding()


def _unexpected_pad_id(twins: Twins) -> int | None:
    """The id that the batch is padded with, if the call expects another."""
    counts = twins.mixed.facts.get("ids")
    if not counts or twins.mixed.facts["pad_id"] in counts:
        return None
    surplus = []
    for value, count in counts.items():
        own = [call.facts.get("ids", {}).get(value, 0) for call in twins.own]
        if count > twins.shares @ own + 0.5:
            surplus.append(int(value))
    return surplus[0] if len(surplus) == 1 else None  # several are positions, and not tokens

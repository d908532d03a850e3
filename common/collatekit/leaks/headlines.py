"""The first sentence about a leak: what changes, and by how much."""

import math

from .leak import Cause, Leak, Sign


def headline(leak: Leak, sample: str, mates: str, batch: str, loss: str) -> str:
    """The other arguments are what to call these, as in "sample 17 (length 4)" or "a sample"."""
    by = _by(leak.size)
    if leak.cause is Cause.BY_DESIGN:
        return f"{loss} crosses the batch by design, so a sample has no loss of its own."
    if leak.cause is Cause.UNKNOWN and leak.sign is Sign.MIXUP:
        return "not checked past the line below, which crosses the batch by design."
    if leak.cause is Cause.UNKNOWN:
        return f"not checked past the line below. The values of {sample} differ beside {mates}."
    if leak.cause is Cause.COULD_WIN:
        return f"padding can change the result, though it doesn't for {batch}."
    if leak.cause is Cause.STATISTICS:
        return f"padding changes the result. It moves BatchNorm's statistics{by} for {batch}."
    if leak.cause is Cause.INVERTED_MASK:
        return "an attention reads the padding in place of the sample."
    if leak.cause is Cause.ROWS_MIXED_UP:
        return f"the samples get mixed up in a batch of {batch}."
    if leak.in_loss and leak.call.size == 1:
        return f"padding changes {loss}{by} in a batch of {batch}."
    what = "a batch mate" if leak.cause in (Cause.MATES, Cause.DOCUMENTS) else "padding"
    change = "or its gradient becomes NaN" if leak.cause is Cause.NAN else f"moves{by}"
    return f"{what} changes the result. {sample.capitalize()} {change} beside {mates}."


def _by(size: float | None) -> str:
    if size is None or not math.isfinite(size):
        return ""
    return f" by {size:.0%}" if size >= 0.02 else f" by {100 * size:.2g}%"

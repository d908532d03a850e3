"""Walk back from the output to the calls that are wrong although their inputs are right."""

from dataclasses import dataclass, replace
from enum import Enum, auto

import numpy as np

from . import reductions, sizing
from .calls import Call, Trace, upstream
from .facts import DIVISIONS, MAXIMA, is_loss
from .matching import SAME, gaps
from .reductions import Twins

NEGLIGIBLE = 1e-5  # a relative change, as from an epsilon in a masked softmax


class Cause(Enum):
    PADDING = auto()
    MATES = auto()  # even a sample that isn't padded changes
    DOCUMENTS = auto()  # the same, among packed samples
    STATISTICS = auto()  # padding enters a BatchNorm's
    COULD_WIN = auto()  # padding enters a max, and only happens to lose
    NAN = auto()
    PADDED_COUNT = auto()  # a sum over real positions is divided by the number of all
    ROWS_MIXED_UP = auto()  # predictions meet other samples' targets
    BY_DESIGN = auto()  # a loss compares the samples. That is no leak.
    UNKNOWN = auto()  # values differ that no recorded call made. That may be no leak.


@dataclass(frozen=True)
class Leak:
    call: Call  # in the mixed batch
    cause: Cause
    in_loss: bool = False
    size: float | None = None  # relative
    reference: int = 0  # which of them it changes
    wrong_pad_id: tuple[Call, int] | None = None  # the call that expects another, and the real one

    @property
    def is_fault(self) -> bool:
        return self.cause not in (Cause.BY_DESIGN, Cause.UNKNOWN)


def find_leaks(references: list[Trace], mixed: Trace, tolerance: float = SAME) -> list[Leak]:
    """The first leak of each kind, in the order of the run. One may hide others behind it.

    `references` are in the order of their samples' sizes, with the largest last.
    """
    leaks = _Examination(references, mixed, tolerance).leaks()
    sizes = [leak.size for leak in leaks if leak.is_fault and leak.size is not None]
    if tolerance < NEGLIGIBLE and any(size <= NEGLIGIBLE for size in sizes):
        leaks = _Examination(references, mixed, NEGLIGIBLE).leaks()  # to see what lies behind it
    first: dict[tuple[bool, bool, bool], Leak] = {}
    for leak in sorted(leaks, key=lambda leak: leak.call.index):
        if leak.size is None or leak.size > NEGLIGIBLE:
            first.setdefault((leak.in_loss, leak.is_fault, leak.cause is Cause.STATISTICS), leak)
    return [_with_pad_id(leak, references, mixed) for leak in first.values()]


class _Examination:
    def __init__(self, references: list[Trace], mixed: Trace, tolerance: float) -> None:
        self.references, self.mixed, self.tolerance = references, mixed, tolerance

    def leaks(self) -> list[Leak]:
        found = []
        spoilt = set().union(*map(self._with_wrong_inputs, self.references))
        for number, reference in enumerate(self.references):
            for leak in self._wrong_calls(reference, spoilt):
                found.append(replace(leak, reference=number))
        used = [call for call in upstream(self.references[-1].outputs) if self.mixed.at(call.site)]
        checks = [self._padded_statistics, self._padded_count, self._padding_that_could_win]
        if any(leak.is_fault and not leak.in_loss for leak in found):
            checks.append(self._padded_targets)
        found += [leak for check in checks for call in used if (leak := check(call))]
        has_new_nan = not any(reference.has_nan_gradient for reference in self.references)
        if self.mixed.has_nan_gradient and has_new_nan and not found:
            found.append(Leak(_origin_of_nan(self.mixed.outputs), Cause.NAN, size=np.inf))
        return found

    def _twins(self, call: Call) -> Twins:
        return Twins(call, self.references, self.mixed)

    def _differs(self, call: Call) -> bool:
        return call.gap is not None and call.gap > self.tolerance

    def _may_differ(self, call: Call) -> bool:
        return call.gap is None or self._differs(call)  # an argmax isn't compared, but may

    def _with_wrong_inputs(self, reference: Trace) -> set[Call]:
        wrong: set[Call] = set()
        spoilt: set[Call] = set()
        for call in upstream(reference.outputs, self._may_differ):
            if not wrong.isdisjoint(call.inputs):
                spoilt.add(call)
            if call in spoilt or self._differs(call):
                wrong.add(call)
        return spoilt

    def _wrong_calls(self, reference: Trace, spoilt: set[Call]) -> list[Leak]:
        """The first in the model, and the first in the loss."""
        suspects = upstream(reference.outputs, self._may_differ)
        model_outputs = [call for call in suspects if call in reference.model_outputs]
        in_model = set(upstream(model_outputs, self._may_differ))
        leaks: list[Leak] = []
        for call in suspects:
            if not self._differs(call) or not spoilt.isdisjoint(self._twins(call).own):
                continue
            is_first = not any(leak.in_loss == (call not in in_model) for leak in leaks)
            if is_first and (leak := self._judged(call, reference, call in in_model)):
                leaks.append(_past_rotary_embedding(leak, self.mixed))
        return leaks

    def _judged(self, call: Call, reference: Trace, in_model: bool) -> Leak | None:
        twins = self._twins(call)
        batched, in_loss = twins.mixed, not in_model
        if call.name == "input" or call.facts.get("is_compiled"):
            return None if in_loss and call.size == 1 else Leak(batched, Cause.UNKNOWN, in_loss)
        if batched.has_nan and not call.has_nan:
            return Leak(_origin_of_nan([batched]), Cause.NAN, size=np.inf)

        is_clean_reduction = twins.error() <= max(reductions.TOLERANCE, self.tolerance)
        is_reduction = call.size == 1 or call.size < reductions.input_size(call)
        if in_loss and (is_clean_reduction or not call.is_learned):  # or a count of the targets
            return None
        if in_loss and is_reduction and twins.has_padding() and self._is_across_batch(twins):
            return Leak(batched, Cause.PADDING, True, sizing.change_in_reduction(twins))

        cause = Cause.MATES if is_clean_reduction else self._cause(twins)
        if in_loss and (cause is not Cause.PADDING or call.size == 1):
            if is_loss(call.name) and not self._foreign_inputs(twins).size:
                return Leak(batched, Cause.ROWS_MIXED_UP, True)
            return Leak(batched, Cause.BY_DESIGN, True)
        return Leak(batched, cause, in_loss, sizing.change_in_output(call, reference, self.mixed))

    def _is_across_batch(self, twins: Twins) -> bool:
        return twins.mixed.size == 1 or all(map(self._differs, twins.own))

    def _cause(self, twins: Twins) -> Cause:
        divisors = {call.facts.get("divisor") for call in twins.own}
        if len(divisors) > 1:
            return Cause.PADDING
        if twins.is_packed():
            return Cause.DOCUMENTS
        largest = twins.own[-1]
        if largest in twins.unpadded() and self._differs(largest):
            return Cause.MATES
        return Cause.PADDING

    def _foreign_inputs(self, twins: Twins) -> np.ndarray:
        """The values in the call's input that no sample has by itself."""
        if any("input" not in call.facts for call in (twins.mixed, *twins.own)):
            return np.array([np.nan])  # too many to keep
        own = np.sort(np.concatenate([call.facts["input"] for call in twins.own]))
        batched = twins.mixed.facts["input"]
        return batched[gaps(batched, own) > self.tolerance]

    def _padded_statistics(self, call: Call) -> Leak | None:
        if "moments" in call.facts and (twins := self._twins(call)).has_padding():
            return Leak(twins.mixed, Cause.STATISTICS, size=sizing.change_in_statistics(twins))
        if call.facts.get("is_statistic") and (twins := self._twins(call)).has_padding():
            is_judged = all(not self._differs(source) for own in twins.own for source in own.inputs)
            if is_judged and call.is_learned:
                return Leak(twins.mixed, Cause.STATISTICS, size=twins.error())
        return None

    def _padded_count(self, call: Call) -> Leak | None:
        if call.name not in DIVISIONS or not call.is_learned or call.facts.get("divisor") is None:
            return None
        if len(self.mixed.at(call.site)) > 1:  # in a loop, it takes the mean over the steps
            return None
        twins = self._twins(call)
        own = [twin.facts["divisor"] for twin in twins.own]
        divisor = twins.mixed.facts["divisor"]
        if None in (*own, divisor) or len(set(own)) == 1 or divisor < max(own):
            return None
        if twins.add_up("numerator") and not twins.add_up("divisor"):
            real = twins.shares @ own
            return Leak(twins.mixed, Cause.PADDED_COUNT, True, abs(real / divisor - 1))
        return None

    def _padding_that_could_win(self, call: Call) -> Leak | None:
        # A max that only steadies a softmax cancels out, and so has no gradient.
        if call.name not in MAXIMA or not call.gradient or not call.inputs:
            return None
        if call.gradient < SAME * (call.inputs[0].gradient or 0):
            return None
        twins = self._twins(call)
        is_global = len({own.shape for own in twins.own}) == 1
        if not is_global or not twins.has_padding() or any(map(self._differs, twins.own)):
            return None
        if any(self._differs(source) for own in twins.own for source in own.inputs):
            return None
        lowest = min(own.facts["input"][0] if "input" in own.facts else np.inf for own in twins.own)
        if (self._foreign_inputs(twins) > lowest).any():
            return Leak(twins.mixed, Cause.COULD_WIN)
        return None

    def _padded_targets(self, call: Call) -> Leak | None:
        """Behind a leak the loss's values are wrong anyway, so its gradient has to tell."""
        twins = self._twins(call)
        counts = [twin.facts.get("counted") for twin in (twins.mixed, *twins.own)]
        if None in counts or call.size > 1 or not twins.has_padding():
            return None
        real, everything = twins.shares @ counts[1:], reductions.input_size(twins.mixed)
        if counts[0] > (real + everything) / 2:  # with room for gradients that happen to be zero
            return Leak(twins.mixed, Cause.PADDING, in_loss=True)
        return None


def _origin_of_nan(starts: list[Call]) -> Call:
    """The first call that gives NaN, or else the last that passes it back as a gradient."""
    calls = upstream(starts)
    in_backward = [
        call for call in calls if any(np.isnan(source.gradient or 0) for source in call.inputs)
    ]
    return next((call for call in calls if call.has_nan), (in_backward or calls)[-1])


def _past_rotary_embedding(leak: Leak, mixed: Trace) -> Leak:
    """Left padding turns queries and keys alike, which cancels out. So blame the attention."""
    call = leak.call
    if call.name != "mul" or all(source.is_learned for source in call.inputs):
        return leak
    for later in mixed.calls[call.index :]:
        if later.place.module != call.place.module:
            break
        if later.name == "scaled_dot_product_attention":
            return replace(leak, call=later)
    return leak


def _with_pad_id(leak: Leak, references: list[Trace], mixed: Trace) -> Leak:
    """Look for a call before the leak that expects a pad id which the batch doesn't hold."""
    if leak.cause is not Cause.PADDING:
        return leak
    for call in upstream([leak.call]):
        ids = call.facts.get("ids")
        if not ids or call.facts["pad_id"] in ids:
            continue
        twins = Twins(call, references, mixed)
        if len(twins.own) < len(references):
            continue
        for value, count in ids.items():
            own = [twin.facts.get("ids", {}).get(value, 0) for twin in twins.own]
            if count > twins.shares @ own + 0.5:
                return replace(leak, wrong_pad_id=(call, value))
    return leak

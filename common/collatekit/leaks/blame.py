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
_FLOAT32_ROUNDING = 1e-6


class Cause(Enum):
    PADDING = auto()
    MATES = auto()  # even a sample that isn't padded changes
    DOCUMENTS = auto()  # the same, among packed samples
    STATISTICS = auto()  # padding enters a BatchNorm's
    COULD_WIN = auto()  # padding enters a max, and only happens to lose
    LOOP = auto()  # a loop carries a state on through the padded steps
    NAN = auto()
    INVERTED_MASK = auto()  # an attention masks every key, even without padding
    PADDED_CLASSES = auto()  # a loss chooses among the positions, as for an answer's start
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
    moved_by: Call | None = None  # such as a flip before it, which puts the padding first

    @property
    def is_fault(self) -> bool:
        return self.cause not in (Cause.BY_DESIGN, Cause.UNKNOWN)


def find_leaks(references: list[Trace], mixed: Trace, tolerance: float = SAME) -> list[Leak]:
    """The first leak of each kind, in the order of the run. One may hide others behind it.

    `references` are in the order of their samples' sizes, with the largest last.
    """
    if mixed.has_float32:
        tolerance = max(tolerance, _FLOAT32_ROUNDING)
    _notice_what_a_mate_hides(references, mixed, tolerance)
    leaks = _Examination(references, mixed, tolerance).leaks()
    if tolerance < NEGLIGIBLE and any(_is_negligible(leak, references) for leak in leaks):
        leaks = _Examination(references, mixed, NEGLIGIBLE).leaks()  # to see what lies behind it
    leaks = [leak for leak in leaks if not _is_negligible(leak, references)]

    first: dict[tuple[bool, bool, bool], Leak] = {}
    # A leak that changes these samples says more than one that could.
    for leak in sorted(leaks, key=lambda leak: (leak.cause is Cause.COULD_WIN, leak.call.index)):
        kind = leak.in_loss, leak.is_fault, leak.cause is Cause.STATISTICS
        first.setdefault(kind, leak)
    in_order = sorted(first.values(), key=lambda leak: leak.call.index)
    return [_with_origin(leak, references, mixed) for leak in in_order]


def _notice_what_a_mate_hides(references: list[Trace], mixed: Trace, tolerance: float) -> None:
    """Where all samples get one result, a mate's row holds it too. So look for other values."""
    in_model = set(upstream(references[0].model_outputs))
    for call in references[0].calls:
        # A loss may compare the samples, so there it only passes a difference on.
        if call not in in_model and all((source.gap or 0) <= tolerance for source in call.inputs):
            continue
        if not call.is_learned or call.gap is None or len(mixed.at(call.site)) != 1:
            continue
        twins = Twins(call, references, mixed)
        if len(twins.own) == len(references) and twins.are_alike(tolerance):
            call.gap = max(call.gap, twins.gap_of_new_values())


def _is_negligible(leak: Leak, references: list[Trace]) -> bool:
    """Whether it is tiny, also where it arises. Untrained layers may damp a large one."""
    if leak.size is None or leak.size > NEGLIGIBLE:
        return False
    own = references[leak.reference].twin_of(leak.call)
    return leak.in_loss or own is None or (own.gap or 0) < 100 * NEGLIGIBLE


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
        if any(leak.is_fault and not leak.in_loss for leak in found):
            in_model = set(upstream(self.references[-1].model_outputs))
            in_loss = [call for call in used if call not in in_model]
            found += filter(None, map(self._padded_targets, in_loss))
        for check in (
            self._inverted_mask,
            self._padded_statistics,
            self._padded_count,
            self._padding_that_could_win,
        ):
            found += filter(None, map(check, used))
        has_new_nan = not any(reference.has_nan_gradient for reference in self.references)
        if self.mixed.has_nan_gradient and has_new_nan and not found:
            found.append(Leak(_origin_of_nan(self.mixed.outputs), Cause.NAN, size=np.inf))
        return found

    def _twins(self, call: Call) -> Twins:
        return Twins(call, self.references, self.mixed)

    def _differs(self, call: Call) -> bool:
        # The batch was collated in float32, and may hold each length as a share of the longest.
        tolerance = self.tolerance if call.is_learned else max(self.tolerance, _FLOAT32_ROUNDING)
        return call.gap is not None and call.gap > tolerance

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
            return Leak(batched, _cause_in_loss(twins), True, sizing.change_in_reduction(twins))

        if step := self._last_step_of_loop(call, reference):
            return Leak(step, Cause.LOOP, in_loss, self._size(call, reference))

        cause = Cause.MATES if is_clean_reduction else self._cause(twins)
        if in_loss and (cause is not Cause.PADDING or call.size == 1):
            if is_loss(call.name) and not self._foreign_inputs(twins).size:
                return Leak(batched, Cause.ROWS_MIXED_UP, True)
            return Leak(batched, Cause.BY_DESIGN, True)
        return Leak(batched, cause, in_loss, self._size(call, reference))

    def _size(self, call: Call, reference: Trace) -> float:
        mates = [trace for trace in self.references if trace is not reference]
        return sizing.change_in_output(call, reference, mates, self.mixed)

    def _last_step_of_loop(self, call: Call, reference: Trace) -> Call | None:
        """The batch's last turn, if `call` takes a loop's final state and the loop ran on."""
        twins = self._twins(call)
        if call.turn > 0 or len(call.inputs) != len(twins.mixed.inputs):
            return None
        for own, batched in zip(call.inputs, twins.mixed.inputs, strict=True):
            turns = {len(trace.at(own.site)) for trace in self.references}
            is_last = own is reference.at(own.site)[-1] and batched.site == own.site
            if own.is_learned and is_last and len(turns) > 1 and batched.turn > own.turn:
                return batched
        return None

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

    def _inverted_mask(self, call: Call) -> Leak | None:
        if not call.facts.get("masks_every_key"):
            return None
        twins = self._twins(call)
        if twins.mixed.facts["masks_every_key"]:  # on purpose, as when a condition is dropped
            return None
        return Leak(twins.mixed, Cause.INVERTED_MASK)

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
            return Leak(twins.mixed, _cause_in_loss(twins), in_loss=True)
        return None


def _cause_in_loss(twins: Twins) -> Cause:
    classes = {call.facts.get("classes") for call in twins.own}
    return Cause.PADDED_CLASSES if len(classes) > 1 else Cause.PADDING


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


def _with_origin(leak: Leak, references: list[Trace], mixed: Trace) -> Leak:
    """Look back from a leak for the nearest call that explains why padding gets there."""
    if leak.cause is not Cause.PADDING:
        return leak
    for call in reversed(upstream([leak.call])):
        twins = Twins(call, references, mixed)
        if len(twins.own) < len(references):
            continue
        if (pad_id := _unexpected_pad_id(twins)) is not None:
            return replace(leak, wrong_pad_id=(call, pad_id))
        if call is not leak.call and not leak.in_loss and _moves_positions(twins):
            return replace(leak, moved_by=call)
    return leak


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
    for value, count in counts.items():
        own = [call.facts.get("ids", {}).get(value, 0) for call in twins.own]
        if count > twins.shares @ own + 0.5:
            return int(value)
    return None

"""Walk back from the output to the calls that are wrong although their inputs are right."""

from dataclasses import replace

import numpy as np

from . import checks, reductions, sizing, variation
from .calls import FLOAT32_ROUNDING, Call, Trace, upstream
from .facts import SPREADS, is_loss
from .leak import Cause, Leak, Sign
from .matching import SAME
from .origins import origin_of_nan, past_rotary_embedding, with_origin
from .reductions import Twins

NEGLIGIBLE = 1e-5  # a relative change, as from an epsilon in a masked softmax


def find_leaks(references: list[Trace], mixed: Trace, tolerance: float = SAME) -> list[Leak]:
    """The first leak of each kind, in the order of the run. One may hide others behind it.

    `references` are in the order of their samples' sizes, with the largest last.
    """
    if mixed.has_float32:
        tolerance = max(tolerance, FLOAT32_ROUNDING)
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
    return [with_origin(leak, references, mixed, tolerance) for leak in in_order]


def _notice_what_a_mate_hides(references: list[Trace], mixed: Trace, tolerance: float) -> None:
    """Where all samples get one result, a mate's row holds it too. So look for other values."""
    in_model = set(upstream(references[0].model_outputs))
    for call in references[0].calls:
        # A loss may compare the samples, so there it only passes a difference on.
        if call not in in_model and all((source.gap or 0) <= tolerance for source in call.inputs):
            continue
        if not call.is_learned or call.gap is None or len(mixed.at(call.site)) != 1:
            continue
        twins = Twins(call, references, mixed, tolerance)
        if len(twins.own) == len(references) and twins.are_alike():
            call.gap = max(call.gap, twins.gap_of_new_values())


def _is_negligible(leak: Leak, references: list[Trace]) -> bool:
    """Whether it is tiny, also where it arises. Untrained layers may damp a large one."""
    if leak.size is None or leak.size > NEGLIGIBLE:
        return False
    own = references[leak.reference].twin_of(leak.call)
    return leak.in_loss or own is None or (own.gap or 0) < 100 * NEGLIGIBLE


def _standardises(call: Call, reference: Trace) -> bool:
    """As for rewards. A mean that divides, as in mask / mask.mean(), may cancel out."""
    if call.name == "mean":
        return any(user.name in ("sub", "isub") for user in reference.users_of(call))
    return call.name in SPREADS


class _Examination:
    def __init__(self, references: list[Trace], mixed: Trace, tolerance: float) -> None:
        self.references, self.mixed, self.tolerance = references, mixed, tolerance

    def leaks(self) -> list[Leak]:
        found = self._differences(crossings=[])
        if crossings := [leak.call for leak in found if leak.cause is Cause.BY_DESIGN]:
            found = self._differences(crossings)
        has_leak_in_model = any(leak.is_fault and not leak.in_loss for leak in found)
        found += self._failed_checks(has_leak_in_model)
        has_new_nan = not any(reference.has_nan_gradient for reference in self.references)
        if self.mixed.has_nan_gradient and has_new_nan and not found:
            found.append(Leak(origin_of_nan(self.mixed.outputs), Cause.NAN, size=np.inf))
        return found

    def _differences(self, crossings: list[Call]) -> list[Leak]:
        suspects = [self._suspects(reference, crossings) for reference in self.references]
        spoilt = set().union(*map(self._with_wrong_inputs, suspects))
        found = []
        for number, reference in enumerate(self.references):
            for leak in self._wrong_calls(reference, suspects[number], spoilt):
                found.append(replace(leak, reference=number))
        return found

    def _suspects(self, reference: Trace, crossings: list[Call]) -> list[Call]:
        """The calls that may pass a difference on. `crossings` compare the samples by design.

        A loss can hide a difference: copies of a sample have a cosine of 1, whatever their values.
        So the walk also starts at the models' outputs, and at each step from them to a crossing.
        """
        # Without a gradient, there is no telling which of an output's values are used.
        starts = [call for call in reference.returned if call.gradient is not None]
        in_model = set(upstream(reference.model_outputs))
        twins = [twin for call in crossings if (twin := reference.twin_of(call))]
        for call in [*twins, *upstream(twins, lambda call: call not in in_model)]:
            starts += [source for source in call.inputs if source.is_learned]
        return upstream([*reference.outputs, *starts], self._may_differ)

    def _failed_checks(self, has_leak_in_model: bool) -> list[Leak]:
        largest = self.references[-1]
        in_model = set(upstream(largest.model_outputs))
        leaks = []
        for call in upstream(largest.outputs):
            if not self.mixed.at(call.site):
                continue
            twins = self._twins(call)
            leaks += [check(twins) for check in checks.OF_EVERY_CALL]
            if has_leak_in_model and call not in in_model:
                leaks.append(checks.padded_targets(twins))
        return [leak for leak in leaks if leak]

    def _twins(self, call: Call) -> Twins:
        return Twins(call, self.references, self.mixed, self.tolerance)

    def _differs(self, call: Call) -> bool:
        return call.differs(self.tolerance)

    def _may_differ(self, call: Call) -> bool:
        return call.gap is None or self._differs(call)  # an argmax isn't compared, but may

    def _with_wrong_inputs(self, suspects: list[Call]) -> set[Call]:
        wrong: set[Call] = set()
        spoilt: set[Call] = set()
        for call in suspects:
            if not wrong.isdisjoint(call.inputs):
                spoilt.add(call)
            if call in spoilt or self._differs(call):
                wrong.add(call)
        return spoilt

    def _wrong_calls(self, reference: Trace, suspects: list[Call], spoilt: set[Call]) -> list[Leak]:
        """Up to the first fault in the model, and the first in any term of the loss."""
        model_outputs = [call for call in suspects if call in reference.model_outputs]
        in_model = set(upstream(model_outputs, self._may_differ))
        leaks: list[Leak] = []
        for call in suspects:
            if not self._differs(call) or not spoilt.isdisjoint(self._twins(call).own):
                continue
            if any(leak.is_fault and leak.in_loss == (call not in in_model) for leak in leaks):
                continue
            if leak := self._judged(call, reference, call in in_model):
                leak = past_rotary_embedding(leak, reference, self.mixed, self.tolerance)
                leaks.append(self._as_augmentation(call, leak) or leak)
        return leaks

    def _as_augmentation(self, call: Call, leak: Leak) -> Leak | None:
        if leak.cause is Cause.BY_DESIGN:
            return None
        if drawn := variation.random_input(call, self.references, self.mixed):
            return Leak(drawn, Cause.UNKNOWN, leak.in_loss, sign=Sign.RANDOM)
        if not variation.is_mixup(self._twins(call)):
            return None
        if variation.has_lengths_after(call, self.references):  # where it would hide a leak
            return Leak(leak.call, Cause.UNKNOWN, leak.in_loss, sign=Sign.MIXUP)
        return Leak(leak.call, Cause.BY_DESIGN, in_loss=True, sign=Sign.MIXUP)

    def _comes_spoilt(self, call: Call, reference: Trace) -> bool:
        """Whether padding has changed most of a model's argument. Augmentation changes less."""
        twins = self._twins(call)
        is_argument = any(call in model_call.inputs for model_call in reference.model_calls)
        if not is_argument or call.missing <= 0.5 or not twins.has_padding():
            return False
        return not self._differs(twins.own[-1])

    def _judged(self, call: Call, reference: Trace, in_model: bool) -> Leak | None:
        twins = self._twins(call)
        batched, in_loss = twins.mixed, not in_model
        if call.name == "input" and self._comes_spoilt(call, reference):
            return Leak(batched, Cause.COLLATE, in_loss, self._size(call, reference))
        if call.name == "input" or call.facts.get("is_compiled"):
            return None if in_loss and call.size == 1 else Leak(batched, Cause.UNKNOWN, in_loss)
        if batched.has_nan and not call.has_nan:
            return Leak(origin_of_nan([batched]), Cause.NAN, size=np.inf)

        if call.facts.get("is_masked") and call.size == 1 and twins.is_a_sum_or_any_mean():
            return None  # a loss whose weights, such as counts of tokens, lie inside the model
        is_clean_reduction = twins.error() <= max(reductions.TOLERANCE, self.tolerance)
        is_reduction = call.size == 1 or call.size < reductions.input_size(call)
        if in_loss and is_clean_reduction:
            return None
        if in_loss and not call.is_learned:  # such as a count of the targets, which may differ
            if not _standardises(call, reference) or not twins.has_padding():
                return None
            return Leak(batched, Cause.PADDING, True, sizing.change_in_reduction(twins))
        if in_loss and is_reduction and twins.has_padding() and self._is_across_batch(twins):
            if self._padding_cancels(call, reference):
                return None
            return Leak(
                batched, checks.cause_in_loss(twins), True, sizing.change_in_reduction(twins)
            )

        if step := self._last_step_of_loop(call, reference):
            return Leak(step, Cause.LOOP, in_loss, self._size(call, reference))

        cause = Cause.MATES if is_clean_reduction else self._cause(twins)
        if in_loss and (cause is not Cause.PADDING or call.size == 1):
            if is_loss(call.name) and not twins.foreign_inputs().size:
                return Leak(batched, Cause.ROWS_MIXED_UP, True)
            return Leak(batched, Cause.BY_DESIGN, True)
        return Leak(batched, cause, in_loss, self._size(call, reference))

    def _padding_cancels(self, call: Call, reference: Trace) -> bool:
        users = [self._twins(user) for user in reference.users_of(call) if self.mixed.at(user.site)]
        return bool(users) and all(map(self._twins(call).padding_cancels_in, users))

    def _size(self, call: Call, reference: Trace) -> float | None:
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

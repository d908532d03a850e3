"""Run a script's step on a long sample, on a short one, and on both together."""

import math
from dataclasses import replace

from ..cure import Evidence, NotTried, remedies_for, wording
from ..leaks import Cause, find_leaks
from ..leaks.calls import upstream
from .child import Stopped
from .runs import Script
from .step import LONG, SHORT, Plan, Step
from .verdict import FOUND, Verdict, judged, not_checked


class _NotChecked(Exception):
    """Its message ends the sentence "The model wasn't checked, because ..."."""


def first_step(
    script: Script, plan: Plan, purpose: str = "with a long sample"
) -> Step | Stopped | None:
    """Two samples are tried first, and not one, since BatchNorm and squeeze() go wrong on one."""
    outcome = script.run(plan, purpose)
    if isinstance(outcome, Stopped) and outcome.has_failed and outcome.batch_size > 2:
        # The script may insist on full batches.
        samples = [LONG] * (outcome.batch_size - 2) + plan.samples
        outcome = script.run(replace(plan, samples=samples), f"{purpose}, in a full batch")
    return outcome


def examine_step(script: Script, first: Step | Stopped | None) -> Verdict:
    """`first` is what came of the `first_step` with copies of the long sample."""
    try:
        plan, mixed = _mixed_step(
            script, _as_step(first, "in float64, on a batch that repeats one sample")
        )
    except _NotChecked as reason:
        return not_checked(str(reason))
    # The plan has come back with the references, which now know what turned up in the batch.
    leaks = find_leaks(mixed.plan.earlier, mixed.trace)
    verdict = judged(leaks, mixed)
    if verdict.code == FOUND:
        faults = [leak for leak in leaks if leak.is_fault]
        evidence = Evidence(faults, mixed.plan.earlier, mixed.trace, mixed.fields)
        verdict.lines += ["", *_try_masked(script, plan, evidence)]
    return verdict


def _try_masked(script: Script, plan: Plan, evidence: Evidence) -> list[str]:
    """The mixed batch once more. The references in `plan` haven't been compared with any yet."""
    try:
        remedies = remedies_for(evidence)
    except NotTried as reason:
        return wording.not_tried(reason)
    models = {remedy.model for remedy in remedies}
    sites = {call.site for call in evidence.mixed.model_calls if call.model in models}
    for reference in plan.earlier:
        reference.take_whole(sites)

    step = script.run(replace(plan, remedies=remedies), "to try masked")
    if not isinstance(step, Step):
        why = step.reason if step else "the script ends before it takes a step"
        return wording.not_cured(remedies, why)
    remedies = step.plan.remedies  # with any alone= that they needed
    for leak in find_leaks(step.plan.earlier, step.trace):
        if leak.cause is not Cause.BY_DESIGN:
            return wording.not_cured(remedies, wording.difference(leak.call.place.line))
    if not _were_compared(step, sites):
        return wording.not_cured(remedies, "the script takes another way with it")
    return wording.cured(remedies)


def _were_compared(step: Step, sites: set[str]) -> bool:
    """Whether some result of each wrapped call has been looked for in the batch."""
    for reference in step.plan.earlier:
        for site in sites:
            call = reference.model_call_at(site)
            if call and all(output.gap is None for output in call.outputs.values()):
                return False
    return True


def _mixed_step(script: Script, long: Step) -> tuple[Plan, Step]:
    """The plan as it was sent, and what came of it."""
    _require_two_sizes(long)
    size = len(long.plan.samples)
    plan = replace(long.plan, training_passes=long.training_passes)

    plan = replace(plan, samples=[SHORT] * size, earlier=[long.trace])
    outcome = script.run(plan, "with a short one")
    short = _as_step(outcome, f"on a batch that repeats sample {long.choices[SHORT].index}")
    _require_same_start(long, short)
    _require_two_shapes(long, short)

    samples = [SHORT] + [LONG] * (size - 1)
    short.trace.share, long.trace.share = 1 / size, (size - 1) / size
    plan = replace(plan, samples=samples, earlier=[short.trace, long.trace])
    outcome = script.run(plan, "with both")
    if isinstance(outcome, Stopped) and outcome.has_failed:  # its sampler may sort by length
        plan.samples.reverse()
        outcome = script.run(plan, "with both, longest first")
    mixed = _as_step(outcome, "on the short and the long sample together")
    _require_same_start(long, mixed)
    return plan, mixed


def _as_step(outcome: Step | Stopped | None, on_what: str) -> Step:
    if outcome is None:
        raise _NotChecked("the script ended without a backward(), or a prediction for a batch.")
    if isinstance(outcome, Stopped):
        when = f"run again {on_what}, " if outcome.has_failed else ""
        raise _NotChecked(when + outcome.explained())
    if not outcome.trace.outputs:
        raise _NotChecked("its result isn't a tensor that was computed from the batch.")
    if outcome.has_random_collate:
        raise _NotChecked("the collate function is random, with a generator of its own.")
    if not outcome.plan.is_mixed and any(output.has_nan for output in outcome.trace.outputs):
        raise _NotChecked(f"its result is NaN even without padding, {on_what}.")
    return outcome


def _require_two_sizes(step: Step) -> None:
    short, long = step.choices
    if short.shapes == long.shapes:
        if step.sizes_vary:
            raise _NotChecked(
                "the collate function pads or cuts every sample to a fixed width. A sample then "
                "has the same padding alone, so there is nothing to compare it with. For this "
                "check, pad to the longest in the batch."
            )
        raise _NotChecked(
            "the samples all have one size. If the dataset pads them, pad in the collate function "
            "for this check."
        )


def _require_two_shapes(long: Step, short: Step) -> None:
    for call in upstream(long.trace.outputs):
        twin = short.trace.twin_of(call)
        if twin is None or twin.shape != call.shape:
            return
    raise _NotChecked(
        "every tensor that leads to the result has the same shape for a short sample as for a long "
        "one. If the step pads to a fixed width, pad to the longest in the batch for this check. "
        "If values pass through .numpy(), .tolist() or .item(), the doctor loses track of them "
        "there, so keep them in tensors."
    )


def _require_same_start(first: Step, later: Step) -> None:
    if first.choices != later.choices or first.training_passes != later.training_passes:
        raise _NotChecked("the script's set-up gives other samples each time, whatever the seed.")
    ours, theirs = first.trace.weights, later.trace.weights
    if not all(math.isclose(ours[site], theirs[site]) for site in ours.keys() & theirs.keys()):
        raise _NotChecked("the script's set-up gives other weights each time, whatever the seed.")

"""Examine an unchanged script: its loader, and then its model and its loss."""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from .child import LoaderJob, LoaderReport, Stopped
from .comparing import examine_step, first_step
from .runs import Script
from .step import LONG, SHORT, Plan, Step
from .verdict import FOUND, NOT_CHECKED, PASSED, Verdict, not_checked


def diagnose_script(command: list[str], job: LoaderJob) -> tuple[int, str]:
    """The exit code and the report."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            script = Script(command, Path(folder))
        except ValueError as error:
            return NOT_CHECKED, f"error: {error}"
        if job.with_model:
            print(
                f"doctor: the set-up of {script.name} will run several times, usually four or "
                "five. Each run is ended before it trains, and saves no model.",
                file=sys.stderr,
            )
        loader = script.run(job, "to examine the loader")
        if not isinstance(loader, LoaderReport):
            return NOT_CHECKED, f"error: {_why_no_loader(script, job.number, loader)}"
        if job.with_model:
            return _with_model(script, job, loader)
        lines = [f"{loader.heading} For the next, use --loader {job.number + 1}."]
        return FOUND if loader.has_problems else PASSED, "\n".join([*lines, loader.with_advice])


def _with_model(script: Script, job: LoaderJob, loader: LoaderReport) -> tuple[int, str]:
    loaders = [loader]
    verdict = _examine_steps(script, job, loaders)
    lines = []
    for loader in loaders:
        lines += [loader.heading, loader.without_advice, ""]
    lines += verdict.lines
    code = FOUND if any(loader.has_problems for loader in loaders) else verdict.code
    if code == PASSED:
        lines += ["", "No problems."]
    return code, "\n".join(lines)


def _examine_steps(script: Script, job: LoaderJob, loaders: list[LoaderReport]) -> Verdict:
    """It adds to `loaders`. The step may have another than the first, as after a validation."""
    if not loaders[0].works:
        return _tried_advice(script, loaders[0])
    plan = Plan([LONG, LONG], first_loader=job.number)
    step = first_step(script, plan)
    verdict = _examine_with_loaders(script, job, loaders, step)
    if verdict.code == FOUND or not isinstance(step, Step) or not step.training_ahead:
        return verdict

    line = step.training_ahead
    step = first_step(script, replace(plan, awaits_backward=True), "on to the training step")
    if step is None:  # it has ended without training
        return verdict
    training = _examine_with_loaders(script, job, loaders, step)
    lines = [*verdict.lines, "", f"After them, the script may train at {line}.", *training.lines]
    return Verdict(training.code or verdict.code, lines)


def _examine_with_loaders(
    script: Script, job: LoaderJob, loaders: list[LoaderReport], step: Step | Stopped | None
) -> Verdict:
    for number in step.loaders if step else ():
        if any(loader.number == number for loader in loaders):
            continue
        loader = script.run(replace(job, number=number), f"to examine loader {number}, the step's")
        if not isinstance(loader, LoaderReport):
            return not_checked(_why_no_loader(script, number, loader))
        loader.heading += " The step takes its batches from this one."
        loaders.append(loader)
        if not loader.works:
            return _tried_advice(script, loader)
    return examine_step(script, step)


def _why_no_loader(script: Script, number: int, outcome: Stopped | None) -> str:
    if outcome and not outcome.has_failed:
        return f"{script.name} wasn't checked: {outcome.explained()}"
    which = "a DataLoader" if number == 1 else f"{number} DataLoaders"
    fix = "Give it the arguments that it trains with, or call collatekit.diagnose(loader) in it."
    if outcome:
        return f"{script.name} failed before it iterated {which}: {outcome.explained()}\n{fix}"
    return f"{script.name} ended or began to train before it iterated {which}. {fix}"


def _tried_advice(script: Script, loader: LoaderReport) -> Verdict:
    """The first collate function with which the script gets through its step."""
    verdict = not_checked(f"DataLoader {loader.number} fails. Mend it, and run the doctor again.")
    failures = []
    for code, collate in loader.candidates:
        plan = Plan([LONG, SHORT], first_loader=loader.number, collate=collate)
        step = first_step(script, plan, "to try a collate function")
        if isinstance(step, Step):
            verdict.lines += ["With this collate function, the script gets through its step:", code]
            return verdict
        failures.append(step.explained() if step else "the script ends before it takes a step.")
    if failures:
        verdict.lines += [
            "The collate function below batches the sound samples, but the script's step didn't "
            f"get through with it: {failures[0]}",
            "Adapt the step to its batches, and use:",
            loader.candidates[0][0],
        ]
    return verdict

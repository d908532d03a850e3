"""Examine an unchanged script: its loader, and then its model and its loss."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from .child import LoaderJob, LoaderReport, Stopped
from .comparing import examine_step
from .runs import Script
from .step import LONG, SHORT, Plan, Step
from .verdict import FOUND, NOT_CHECKED, PASSED


def diagnose_script(
    command: list[str], nth: int, options: dict[str, Any], with_model: bool = True
) -> tuple[int, str]:
    """The exit code and the report."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            script = Script(command, Path(folder))
        except ValueError as error:
            return NOT_CHECKED, f"error: {error}"
        if with_model:
            print(
                f"doctor: the set-up of {script.name} will run several times, usually four. Each "
                "run is ended before it trains, and saves no model.",
                file=sys.stderr,
            )
        loader = script.run(LoaderJob(nth, options), "to examine the loader")
        if not isinstance(loader, LoaderReport):
            return NOT_CHECKED, f"error: {_why_no_loader(script, nth, loader)}"

        lines = [
            f"This is DataLoader number {nth} that the script iterates, over a {loader.dataset}. "
            f"For the next, use --loader {nth + 1}."
        ]
        code = FOUND if loader.has_problems else PASSED
        if with_model and loader.works:
            verdict = examine_step(script)
            lines += [loader.before_model, "", *verdict.lines]
            code = FOUND if loader.has_problems else verdict.code
            if code == PASSED:
                lines += ["", "No problems."]
        elif with_model and loader.candidates:
            lines += [loader.without_advice, "", *_tried_advice(script, loader)]
        else:
            lines.append(loader.with_advice)
        return code, "\n".join(lines)


def _why_no_loader(script: Script, nth: int, outcome: Stopped | None) -> str:
    if outcome and not outcome.has_failed:
        return f"{script.name} wasn't checked: {outcome.reason}"
    which = "a DataLoader" if nth == 1 else f"{nth} DataLoaders"
    ending = "failed" if outcome else "ended or began to train"
    cause = f": {outcome.reason}" if outcome else ""
    return (
        f"{script.name} {ending} before it iterated {which}{cause}. Give it the arguments that it "
        "trains with, or call collatekit.diagnose(loader) in it."
    )


def _tried_advice(script: Script, loader: LoaderReport) -> list[str]:
    """The first collate function with which the script gets through its step."""
    failures = []
    for code, collate in loader.candidates:
        step = script.run(Plan([LONG, SHORT], collate=collate), "to try a collate function")
        if isinstance(step, Step):
            return [
                "With this collate function, the script gets through its step:",
                code,
                "",
                "Then run the doctor again, to see whether the model reads the padding.",
            ]
        failures.append(step.reason if step else "it ends without a backward().")
    return [
        "This collate function batches the sound samples. The script's step doesn't take its "
        f"batches as it is, since {failures[0]}",
        loader.candidates[0][0],
    ]

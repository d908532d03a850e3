"""Which rules batch these samples, and what no rule should paper over.

Errors and the doctor both take their advice from here.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..errors import DOCTOR, CollateError, Misfit
from .calls import Call, Rules, dotted, overlap
from .findings import Column, Findings
from .numeric import has_sparse_records
from .sketch import sketch_sample
from .structure import rules_for
from .targets import pad_targets


def advise(
    column: Column, write: Callable[[Rules], Call], pins_dtypes: bool, optional: Sequence[str] = ()
) -> Findings:
    """`write` makes the line to paste from rules by path."""
    found = _examine(column, Findings(pins_dtypes, optional=optional))
    # Where a dim may hold channels or a length, the problem asks. Give the rule for a length too.
    questions = [i for i, p in enumerate(found.problems) if p.description.endswith("?")]
    if questions:
        if_lengths = _examine(column, Findings(pins_dtypes, has_channels=False, optional=optional))
        last = found.problems[questions[-1]]
        answer = f"{last.description} Then use {write(if_lengths.rules)}."
        found.problems[questions[-1]] = replace(last, description=answer)
    return found


def _examine(column: Column, found: Findings) -> Findings:
    found.rules = rules_for(column, (), found) if column else {}
    pad_targets(found)
    return found


def explain(
    misfit: Misfit,
    samples: list[Any],
    write: Callable[[Rules], Call],
    ruled: Iterable[str] = (),
    optional: Sequence[str] = (),
) -> CollateError:
    """The error that the user sees: what doesn't fit, why, and the rule for this whole batch.

    Of the `ruled` fields, which have rules of the user's own, only the misfit is spoken of.
    """
    column = [(i, sketch_sample(sample)) for i, sample in enumerate(samples) if sample is not None]
    found = advise(column, write, pins_dtypes=False, optional=optional)
    settled = [path for path in ruled if not overlap(path, dotted(misfit.path))]

    def is_open(field: str) -> bool:
        return not any(overlap(field, path) for path in settled) or not field

    fixes = [str(problem) for problem in found.problems if is_open(problem.field)]
    if not fixes:
        call = write(found.rules)
        fixes = [f"use {call}."]
        if has_sparse_records(found) and call.packed() != call:
            fixes[0] += "\nPack() in place of Pad() joins the samples with no padding."
    causes = [text for field, text in found.notes if is_open(field)]
    return CollateError("\n".join([str(misfit), *causes, *(f"Fix: {f}" for f in fixes), DOCTOR]))

"""Compare the samples alone with their batch, in one mode of the model such as training."""

import math

import numpy as np

from .._core.nested import output_name
from ..cure import Evidence
from ..leaks import Cause, Leak, find_leaks
from ..leaks.calls import FLOAT32_ROUNDING
from ..leaks.matching import SAME
from . import report
from .gradients import gradient_errors
from .report import InvarianceReport
from .rows import row_errors, scalar_errors, values_in
from .running import Run, Runner

FAILURES = RuntimeError, TypeError, ValueError, AssertionError  # of the user's model


class Comparison:
    """Making one runs each sample alone. `of_outputs` and `of_gradients` give a fault, or None."""

    def __init__(self, runner: Runner, mode: str = "") -> None:
        self._runner, self._mode = runner, mode
        self._tolerance = runner.tolerance()
        self._rounding = SAME if runner.in_float64 else self._tolerance
        self.error = 0.0  # the largest that was seen
        self.unseen: list[str] = []
        self.alone = runner.references()  # by the sample's index, the smallest first
        self.batches: list[Run] = []

    def of_outputs(self) -> InvarianceReport | None:
        # With the largest last, which has no padding, whatever moves it came from a batch mate.
        *smaller, largest = self.alone
        try:
            fault = self._in_batch([*reversed(smaller), largest])
        except FAILURES:  # as when it needs them sorted
            self.unseen.append("the samples in another order, which the model refuses")
            fault = None
        return self._in_batch(sorted(self.alone)) if fault is None else fault

    def of_gradients(self) -> InvarianceReport | None:
        model, rounding = self._runner.caller.model, self._rounding
        if self.batches[-1].trace.has_float32:
            rounding = FLOAT32_ROUNDING
        with self._runner.outputs_with_graphs() as (*alone, batched):
            results = list(gradient_errors(model, batched, alone, rounding, self._tolerance))
        if not results and list(model.parameters()):
            self.unseen.append("gradients, since the output has none to compare")
        for result in results:
            self.error = max(self.error, result.error)
            if result.error > self._tolerance and result.is_of_scalar:
                return report.of_scalar(self._mode, result.error)
            if result.error > self._tolerance:
                return report.of_gradient(result.parameter, result.error)
        return None

    def is_random(self) -> bool:
        """Whether chance that the recorder can't take out, or a state, explains a difference."""
        runs = [*self.alone.values(), *self.batches]
        if len({run.next_draws for run in runs}) > 1:
            return True
        index, first = next(iter(self.alone.items()))
        return not _agree(first, self._runner.alone(index))

    def still_holds(self) -> bool:
        """Whether the batch gives what it gave, after a change of mode."""
        return _agree(self.batches[-1], self._runner.together(sorted(self.alone), []))

    def _in_batch(self, order: list[int]) -> InvarianceReport | None:
        mixed, leak = self._first_leak(self.alone, order)
        self.batches.append(mixed)
        if any(map(_has_nan, self.alone.values())):
            if leak is None or leak.cause is not Cause.INVERTED_MASK:
                return report.unchecked(report.NAN_ALONE, math.inf)
            return report.of_leak(leak, self._mode, math.inf)
        if leak and leak.in_loss:
            # Beside copies of a sample, a loss that compares samples can't pass for one that pads.
            copies = self._runner.references(copies=len(order))
            leak = self._first_leak(copies, order)[1] or leak

        alone = [self.alone[index].output for index in order]
        errors = dict(row_errors(mixed.output, alone, self._runner.batches.keep_their_order()))
        self.error = max([self.error, *errors.values()])
        wrong = [output_name(path) for path, error in errors.items() if error > self._tolerance]
        remarks = []
        if 0 < len(wrong) < len(errors):
            remarks.append(f"If you don't use {wrong[0]}, have forward leave it out.")
        if leak:
            return report.of_leak(leak, self._mode, self.error, remarks)
        if wrong:
            return report.of_row(self._mode, wrong[0], self.error, remarks)
        error = max(scalar_errors(mixed.output, alone), default=0.0)
        return report.of_scalar(self._mode, error) if error > self._tolerance else None

    def _first_leak(self, references: dict[int, Run], order: list[int]) -> tuple[Run, Leak | None]:
        traces = [run.trace for run in references.values()]
        mixed = self._runner.together(order, traces)
        leaks = find_leaks(traces, mixed.trace, self._rounding)
        leaks.sort(key=lambda leak: (not leak.is_fault, leak.cause is Cause.COULD_WIN))
        self._runner.evidence = Evidence(leaks, traces, mixed.trace)
        return mixed, leaks[0] if leaks else None


def _has_nan(run: Run) -> bool:
    values = values_in(run.output)
    has_nothing_finite = values.size > 0 and not np.isfinite(values).any()
    return bool(np.isnan(values).any()) or has_nothing_finite or run.trace.has_nan_gradient


def _agree(first: Run, second: Run) -> bool:
    ours, theirs = values_in(first.output), values_in(second.output)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, SAME, SAME, equal_nan=True)

"""Check a model in each of its modes, and decide what the samples allow to be said of it."""

import contextlib
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from .._core.nested import output_name
from .._core.restoring import keeping_random_state
from ..cure import Evidence
from ..inference.calling import Forward
from ..inference.inputs import CollateFn
from ..leaks.batch_norm import is_batch_norm
from ..leaks.calls import upstream
from ..leaks.fixed_width import padded_to_fixed_width
from ..leaks.samples import shapes_in
from . import report
from .batches import Batches
from .comparing import FAILURES, Comparison
from .cure import try_masked
from .loading import samples_of
from .outputs import opaque_parts
from .report import InvarianceReport
from .running import Caller, Runner
from .sandbox import sandbox

_PAD_TO_LONGEST = "For this check, pad to the longest in the batch."


def check_invariance(
    model: nn.Module,
    samples: Iterable[Any],
    collate: CollateFn | None = None,
    *,
    forward: Forward | None = None,
    gradients: bool = True,
) -> InvarianceReport:
    """Find out whether a model gives each sample the same result in a batch as alone.

    It runs each sample alone, and the batch in two orders, in float64 and without dropout. It does
    so in evaluation mode, in training mode and under `no_grad`. The output may have any layout.
    If something differs, the report names the operation, its line and a fix, as the doctor does.

    Args:
        model: The module to check. Its weights, buffers, gradients and modes are left as they
            were, and so are the random number generators.
        samples: A few samples of different sizes. A leak that they don't set off stays hidden.
            Or a `DataLoader`, from whose dataset four are chosen. Its sampler isn't run.
        collate: Any function from a list of samples to a batch. For a `DataLoader` it defaults to
            the loader's own. A sample alone is stripped of the padding that `Pad(size=...)` or
            `multiple_of` adds. With a fixed width from a function of your own, the report says
            what wasn't checked.
        forward: A function `forward(model, batch)` that calls the model. The default is
            `model(batch)`. All that it returns is compared, so return only what you use. Every
            tensor of a batch goes to the model's device, so give `pack_padded_sequence`
            `lengths.cpu()`.
        gradients: Whether to compare the parameters' gradients too. False is quicker.

    Returns:
        An `InvarianceReport`. Print it for the place of a leak and the likely fix. It also tries
        `masked` on a leak, and gives the line to paste if that cures it.

    >>> from collatekit import Pad
    >>> samples = [torch.randn(2, 4), torch.randn(5, 4)]
    >>> net = nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 3, batch_first=True, bidirectional=True))
    >>> report = check_invariance(net, samples, Pad(), forward=lambda net, x: net(x.data)[0])
    >>> report.ok, report.layer
    (False, '1')
    """
    with keeping_random_state(model.parameters()):
        batches = _batches_of(samples, collate)
        call = forward or (lambda model, batch: model(batch))

        def check(model: nn.Module, call: Forward) -> InvarianceReport:
            return _in_best_precision(Caller(model, call), batches, gradients)[0]

        outcome, evidence = _in_best_precision(Caller(model, call), batches, gradients)
        if outcome.ok or not outcome.checked or evidence is None:
            return outcome
        lines = try_masked(model, call, batches.of(batches.by_size()), evidence, check)
        return replace(outcome, message="\n".join([outcome.message, *lines]))


def _batches_of(samples: Iterable[Any], collate: CollateFn | None) -> Batches:
    if isinstance(samples, DataLoader):
        if collate is None:
            collate, samples = samples.collate_fn, samples_of(samples)
        elif samples.batch_sampler is not None:  # or else it yields the samples themselves
            samples = samples_of(samples)
    if collate is None:
        raise TypeError("check_invariance needs a collate function, unless it gets a DataLoader.")
    samples = list(samples)
    if not samples:
        raise ValueError("check_invariance got no samples. Give it a few of different sizes.")
    return Batches(samples, collate, trims=True)


def _in_best_precision(
    caller: Caller, batches: Batches, gradients: bool
) -> tuple[InvarianceReport, Evidence | None]:
    """Best in float64 with no padding at all around a lone sample. Not every model allows that."""
    for in_float64, trims in (True, True), (False, True), (True, False):
        with contextlib.suppress(*FAILURES):  # the model's own error comes again below
            runner = Runner(caller, replace(batches, trims=trims), in_float64)
            outcome = _check(runner, gradients)
            if not in_float64 or outcome.error < math.inf:  # else float64 may have made the NaN
                return outcome, runner.evidence
    runner = Runner(caller, replace(batches, trims=False), in_float64=False)
    return _check(runner, gradients), runner.evidence


def _check(runner: Runner, gradients: bool) -> InvarianceReport:
    model = runner.caller.model
    training = {module for module in model.modules() if module.training}
    with sandbox(model, runner.in_float64):
        first = Comparison(runner)
        fault = first.of_outputs()
        if fault is None and gradients:
            fault = first.of_gradients()
        if fault is not None:
            return report.unchecked(report.RANDOM) if first.is_random() else fault
        unseen = first.unseen if gradients else [*first.unseen, "gradients"]

        with torch.no_grad():
            fault = _in_other_mode(runner, first, "under no_grad", unseen)
        if fault is None:
            fault = _in_training(runner, first, training, unseen)
    return _without_fault(runner.batches, first, unseen) if fault is None else fault


def _in_training(
    runner: Runner, first: Comparison, training: set[nn.Module], unseen: list[str]
) -> InvarianceReport | None:
    """`training` are the modules that came in that mode. Any frozen among them stay frozen."""
    model = runner.caller.model
    if not training:
        training = {module for module in model.train().modules() if module.training}
    for module in model.modules():
        module.training = module in training
    unseen_before = len(unseen)
    fault = _in_other_mode(runner, first, "in training mode", unseen)
    if len(unseen) == unseen_before:
        return fault
    # The mode as a whole can't be judged, but its BatchNorms still can.
    for module in model.modules():
        module.training = module in training and is_batch_norm(module)
    return _in_other_mode(runner, first, "in training mode", [])


def _in_other_mode(
    runner: Runner, first: Comparison, mode: str, unseen: list[str]
) -> InvarianceReport | None:
    """A report of a fault, or None. If the mode can't be judged, that is added to `unseen`."""
    try:
        if first.still_holds():
            return None
        comparison = Comparison(runner, f" {mode}")
        fault = comparison.of_outputs()
    except Exception as error:  # such as a detector that trains only with targets
        unseen.append(f"the model {mode}, where it raises {type(error).__name__}")
        return None
    if fault is not None and comparison.is_random():
        unseen.append(f"the model {mode}, where it is random beyond its dropout")
        return None
    return fault


def _without_fault(batches: Batches, first: Comparison, unseen: list[str]) -> InvarianceReport:
    """Nothing differed. That is only worth something if a leak would have shown."""
    traces = [run.trace for run in first.alone.values()]
    shapes = {tuple(call.shape for call in upstream(trace.outputs)) for trace in traces}
    own_shapes = [shapes_in(batches.samples[index]) for index in first.alone]
    if all(own == own_shapes[0] for own in own_shapes) and batches.have_one_shape():
        return report.unchecked("the samples need no padding. Give it samples of different sizes.")
    if not any(trace.outputs for trace in traces):
        return report.unchecked("the output holds no tensor that was computed from the batch.")
    if batches.have_one_shape() or len(shapes) == 1:
        return report.unchecked(
            "every sample is padded or cut to a fixed width, so it has the same padding alone. "
            + _PAD_TO_LONGEST
        )

    if call := padded_to_fixed_width(traces[0], traces[-1], (own_shapes[0], own_shapes[-1])):
        part = f"a tensor of shape {list(call.shape)} that is padded to a fixed width"
        return report.partly_checked(first.error, [part, *unseen], _PAD_TO_LONGEST)

    alone = [run.output for run in first.alone.values()]
    if opaque := opaque_parts(first.batches[-1].output, alone):
        parts = [f"{output_name(path)} ({name})" for path, name in opaque.items()]
        fix = "Have forward return the tensors in that, or leave it out."
        return report.partly_checked(first.error, [*parts, *unseen], fix)
    return report.passed(len(batches.samples), first.error, unseen)

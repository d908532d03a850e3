"""Decide which comparisons a model and its samples allow, run them, and report."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from .._core.restoring import keeping_random_state, random_states
from ..batch import to_device
from ..inference.calling import explaining_moved_lengths
from . import report
from .batches import Batches, CollateFn, in_float64
from .compare import IN_TRAINING, Comparer, Comparison
from .cure import Forward, padded_in, with_padded_arguments
from .report import InvarianceReport
from .sandbox import is_batch_norm, sandbox, set_training

# Relative. Looser than float64 needs, since many models take a softmax in float32 regardless.
TOLERANCE = 1e-5
# For models that can't run in float64.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
_FAILURES = RuntimeError, TypeError, ValueError, AssertionError


def check_invariance(
    model: nn.Module,
    samples: Iterable[Any],
    collate: CollateFn,
    *,
    forward: Forward | None = None,
    gradients: bool = True,
) -> InvarianceReport:
    """Find out whether a model gives each sample the same result in a batch as alone.

    It runs each sample alone, in the batch, and in the batch reversed. It finds each sample's part
    of the output by itself, whether that is batch-first or time-major, padded or packed. A scalar
    passes if it is a sum, or a mean with fixed weights, of what the samples give alone. For any
    other loss, such as a contrastive one, return what goes into it.

    It runs in float64 with dropout, cuDNN and TF32 off, and allows a relative difference of 1e-5.
    A model that fails in float64 is checked in its own precision, with 2e-3 for float32. Trainable
    parameters that are still zero get small values, since they would hide a leak. A model in
    training mode is checked in both modes. BatchNorm in training depends on its batch mates by
    design, so there it checks that more padding changes nothing.

    Args:
        model: The module to check. Its weights, buffers, gradients and modes are left as they
            were, and so are the random number generators.
        samples: A few samples of different sizes. A leak that they don't set off stays hidden.
        collate: Any function from a list of samples to a batch. A sample alone is stripped of the
            padding that `Pad(size=...)` or `multiple_of` adds. With a fixed width from a function
            of your own, the report says that nothing was checked.
        forward: A function `forward(model, batch)` that calls the model. The default is
            `model(batch)`. All that it returns is compared, so return only what you use. Every
            tensor of a batch goes to the model's device, so give `pack_padded_sequence`
            `lengths.cpu()`.
        gradients: Whether to compare the parameters' gradients too. False is quicker.

    Returns:
        An `InvarianceReport`. Print it for the place of a leak and the likely fix. If the batch
        holds a `Padded`, it also says whether `masked(model)` cures the leak.

    >>> from collatekit import Pad
    >>> samples = [torch.randn(2, 4), torch.randn(5, 4)]
    >>> net = nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 3, batch_first=True, bidirectional=True))
    >>> report = check_invariance(net, samples, Pad(), forward=lambda net, x: net(x.data)[0])
    >>> report.ok, report.layer
    (False, '1')
    """
    samples = list(samples)
    if not samples:
        raise ValueError("check_invariance got no samples. Give it a few of different sizes.")
    call = forward or (lambda model, batch: model(batch))
    outcome = _in_best_precision(model, samples, collate, call, gradients)
    if outcome.ok or not outcome.checked:
        return outcome
    with keeping_random_state(model.parameters()):
        if not padded_in(collate(samples)):
            return outcome
    cure = _try_masked(model, samples, collate, call, gradients)
    return dataclasses.replace(outcome, message=f"{outcome.message}\n{cure}")


def _try_masked(
    model: nn.Module, samples: list[Any], collate: CollateFn, call: Forward, gradients: bool
) -> str:
    try:
        from ..masking import UnsupportedOperation, masked
    except (ImportError, AttributeError) as error:
        return f"masked(model) wasn't tried, since it doesn't load on this torch: {error}"
    try:
        call = with_padded_arguments(call)
        outcome = _in_best_precision(masked(model), samples, collate, call, gradients)
    except UnsupportedOperation as refusal:
        return f"masked(model) refuses it {refusal}".replace("\nFix: ", " To get past that: ")
    except Exception as error:  # the report on the model itself must not be lost
        return f"masked(model) can't take its place in this forward: {error}"
    if outcome.ok:
        return "masked(model) cures it. Give that each Padded whole, in place of its .data."
    return "masked(model) doesn't cure it."


def _in_best_precision(
    model: nn.Module, samples: list[Any], collate: CollateFn, call: Forward, gradients: bool
) -> InvarianceReport:
    parameters = list(model.parameters())
    own_tolerance = max([TOLERANCES.get(p.dtype, TOLERANCE) for p in parameters] or [2e-3])

    def check(double: bool, trim: bool) -> InvarianceReport:
        def run(batch: Any) -> Any:
            batch = to_device(batch, parameters[0].device) if parameters else batch
            with explaining_moved_lengths():
                return call(model, in_float64(batch) if double else batch)

        with keeping_random_state(model.parameters()):
            batches = Batches(samples, collate, trim)
        training = [module for module in model.modules() if module.training]
        with sandbox(model, double):
            tolerance = TOLERANCE if double else own_tolerance
            return _check(Comparer(model, run, batches, tolerance, gradients), training)

    # Best in float64 with no padding at all around a lone sample, but not every model allows it.
    for double, trim in [(True, True), (False, True), (True, False)]:
        with contextlib.suppress(*_FAILURES):  # the model's own error comes again below
            outcome = check(double, trim)
            if not double or outcome.error < torch.inf:  # else float64 may have made the NaN
                return outcome
    return check(double=False, trim=False)


def _check(comparer: Comparer, training: list[nn.Module]) -> InvarianceReport:
    done: list[Comparison] = []
    unseen: list[str] = []
    for result in filter(None, _comparisons(comparer, training, unseen)):
        if result.error > comparer.tolerance:
            if not comparer.is_repeatable():
                return report.unchecked(report.RANDOM)
            return report.failure(comparer.model, result, comparer.cause_of(result))
        done.append(result)
    if not any(result.compared for result in done):
        return report.unchecked("the output can't be split into samples. Return a row for each.")
    if comparer.batches.only_stacked:
        return report.unchecked("the samples need no padding. Give it samples of different sizes.")
    unseen += ["gradients"] * (not comparer.gradients)
    return report.success(done, len(comparer.batches.samples), done[0].unseen + unseen)


def _comparisons(
    comparer: Comparer, training: list[nn.Module], unseen: list[str]
) -> Iterator[Comparison | None]:
    """Each is made only if those before it held. What can't be made is added to `unseen`."""
    yield (first := comparer.with_alone())
    if first.unsplit:
        yield comparer.with_more_padding()
    try:
        yield comparer.with_other_mates()
    except _FAILURES:  # as when it needs them sorted
        unseen.append("the samples in another order, which the model refuses")

    if not training:
        unseen.append("training mode, since the model is in evaluation mode")
    else:
        set_training(training)
        before = random_states(comparer.model.parameters())
        try:
            result = comparer.with_alone(IN_TRAINING) if comparer.has_changed() else None
        except _FAILURES as error:
            unseen.append(f"training mode, which raises {type(error).__name__}")
        else:
            differs = result is not None and result.error > comparer.tolerance
            has_drawn = random_states(comparer.model.parameters()) != before
            if differs and (has_drawn or not comparer.is_repeatable()):
                unseen.append("training mode, which is random beyond its dropout")
            else:
                yield result

    # BatchNorm depends on the batch mates by design, but must not on the padding.
    if any(map(is_batch_norm, comparer.model.modules())):
        comparer.model.eval()
        for module in filter(is_batch_norm, training):
            module.train()
        comparer.mixes = True
        yield comparer.with_more_padding()

"""Decide which comparisons a model and its samples allow, run them, and report."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..batch import to_device
from .batches import CollateFn, in_float64, less_and_more_padded, only_stacked, padding_sides, tight
from .compare import Comparison, compare
from .report import InvarianceReport, likely_fix
from .sandbox import is_batch_norm, sandbox

Forward = Callable[[Any, Any], Any]

# Relative. Looser than float64 needs, since many models take a softmax in float32 regardless.
TOLERANCE = 1e-5
# For models that can't run in float64.
TOLERANCES = {torch.float32: 2e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}


def check_invariance(
    model: nn.Module, samples: Iterable[Any], collate: CollateFn, *, forward: Forward | None = None
) -> InvarianceReport:
    """Run each sample alone and all together, and compare outputs and parameter gradients.

    `forward(model, batch)` calls the model; the default is `model(batch)`. The model is left as it
    was. Print the report for the likely fix.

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
    # Best in float64 with no padding at all around a lone sample, but not every model allows it.
    *preferred, last = [(True, True), (False, True), (True, False), (False, False)]
    for double, trim in preferred:
        try:
            return _check(model, samples, collate, call, double, trim)
        except (RuntimeError, TypeError, ValueError, AssertionError):
            continue  # an error of the model's own comes again in the last attempt
    return _check(model, samples, collate, call, *last)


def _check(
    model: nn.Module,
    samples: list[Any],
    collate: CollateFn,
    call: Forward,
    double: bool,
    trim: bool,
) -> InvarianceReport:
    parameters = list(model.parameters())
    tolerance = max([TOLERANCES.get(p.dtype, TOLERANCE) for p in parameters] or [2e-3])
    tolerance = TOLERANCE if double else tolerance
    norms = [module for module in model.modules() if is_batch_norm(module)]
    training = [module for module in norms if module.training]
    # BatchNorm with no running statistics uses the batch's in evaluation too.
    always_mixes = any(not getattr(module, "track_running_stats", True) for module in norms)

    def forward(batch: Any) -> Any:
        batch = to_device(batch, parameters[0].device) if parameters else batch
        return call(model, in_float64(batch) if double else batch)

    with torch.random.fork_rng([]):
        together = collate(samples)
        alone = [tight(collate([sample])) if trim else collate([sample]) for sample in samples]
        if only_stacked(together, alone):
            return _unchecked("the samples need no padding. Give it samples of different sizes.")
        sides = padding_sides(together, alone)

    done: list[tuple[str, Comparison]] = []
    with sandbox(model, double):
        if not always_mixes:
            result = compare(model, forward, together, alone, sides, tolerance)
            done += [("in the batch than alone", result)] if result.compared else []
        if training or always_mixes or result.unsplit:
            for module in training:
                module.train()
            batches = less_and_more_padded(samples, collate) if trim else None
            if batches and not any(result.error > tolerance for _, result in done):
                result = compare(model, forward, batches[1], batches[:1], sides, tolerance)
                done += [("with more padding", result)] if result.compared else []
        failed = next((entry for entry in done if entry[1].error > tolerance), None)
        if (
            failed
            and compare(model, forward, together, [collate(samples)], sides, tolerance).error
            > tolerance
        ):
            return _unchecked(
                "the same batch gives different results twice, even without dropout. Switch off "
                "the randomness or the state in the model or the collate function."
            )

    if not done:
        return _unchecked("the output can't be split into samples. Have forward return a row each.")
    return _failure(model, *failed) if failed else _success(done, len(samples))


def _unchecked(reason: str) -> InvarianceReport:
    return InvarianceReport(False, 0.0, None, False, f"Nothing was checked: {reason}")


def _success(done: list[tuple[str, Comparison]], samples: int) -> InvarianceReport:
    error = max(result.error for _, result in done)
    ways = " or ".join(way for way, _ in done)
    message = (
        f"Batch invariant: the outputs and gradients of {samples} samples are no different {ways} "
        f"(largest relative difference {error:.1e})."
    )
    return InvarianceReport(True, error, None, True, message)


def _failure(model: nn.Module, way: str, result: Comparison) -> InvarianceReport:
    module = model.get_submodule(result.layer or "")
    place = f'"{result.layer}"' if result.layer else "the model's own forward"
    message = (
        f"Not batch invariant: a sample's result is different {way}. Relative to their size, "
        f"outputs differ by {result.output_error:.1e} and gradients by "
        f"{result.gradient_error:.1e}.\n"
        f"Padding or a batch mate first reaches a real position in {place} "
        f"({type(module).__name__}).\nFix: {likely_fix(module)}"
    )
    return InvarianceReport(False, result.error, result.layer, True, message)

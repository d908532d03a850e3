"""Compare one run of a model with the runs that it should equal: outputs, gradients, layers."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .batches import Batches
from .blame import first_leak
from .matching import difference
from .outputs import Pairing, part_at
from .scalars import probes, weigh
from .tracing import Trace, tensors_in, trace

ALONE, SWAPPED, PADDED = "in the batch than alone", "among other batch mates", "with more padding"
IN_TRAINING = "in training mode in the batch than alone"
# In pure float64, a value this much smaller than the largest is still held to the tolerance.
FINEST = 1e-6


@dataclass
class Comparison:
    way: str
    output_error: float = 0.0
    gradient_error: float = 0.0
    compared: int = 0  # parts of the output
    unsplit: int = 0  # tensors that have no part per sample, and are no scalars
    unseen: list[str] = field(default_factory=list)
    nan_alone: str = ""  # what is NaN without any batch mate
    crosses: bool = False  # a scalar is no sum or weighted mean of the samples' own
    layer: str | None = None
    in_loss: bool = False  # all was right until a loss function

    @property
    def error(self) -> float:
        return math.inf if self.nan_alone else max(self.output_error, self.gradient_error)


@dataclass
class Comparer:
    model: nn.Module
    forward: Callable[[Any], Any]
    batches: Batches
    tolerance: float
    gradients: bool
    mixes: bool = False  # whether BatchNorm may use the batch's statistics

    def run(self, batch: Any) -> Trace:
        return trace(self.model, lambda: self.forward(batch), self.mixes)

    def with_alone(self, way: str = ALONE) -> Comparison:
        self._alone = [self.run(batch) for batch in self.batches.alone]
        self._together, order = self.run(self.batches.together), self.batches.order
        expected, result = [self._alone[index] for index in order], Comparison(way)
        pairing = Pairing(self.batches.sides, self._together, expected)
        mixtures = probes(order) if pairing.scalars else []
        outputs = [self.run(self.batches.of(mixture)[0]).output for mixture in mixtures]
        for path, batched, own in pairing.scalars:
            seen = [part_at(output, path).item() for output in outputs]
            weights, error = weigh(order, [x.item() for x in own], mixtures, seen)
            pairing.pairs.append((batched, sum(map(torch.mul, own, weights), torch.tensor(0))))
            result.output_error = max(result.output_error, error)
        result.crosses = result.output_error > self.tolerance
        return self._compare(result, pairing, self._together, expected, self.gradients)

    def with_other_mates(self) -> Comparison:
        """The batch in reverse, so that each sample has other neighbours and another place."""
        batch, order = self.batches.of(self.batches.order[::-1])
        actual, expected = self.run(batch), [self._alone[index] for index in order]
        pairing = Pairing(self.batches.sides, actual, expected)
        for path, batched, _ in pairing.scalars:
            pairing.pairs.append((batched, part_at(self._together.output, path).sum()))
        return self._compare(Comparison(SWAPPED), pairing, actual, expected, gradients=False)

    def with_more_padding(self) -> Comparison | None:
        if not (found := self.batches.less_and_more_padded):
            return None
        less, more, sides = self.run(found[0]), self.run(found[1]), self.batches.sides
        real = Pairing(sides, less, [self._alone[index] for index in found[2]]).parts
        pairing = Pairing(sides, more, [less], real)
        return self._compare(Comparison(PADDED), pairing, more, [less], self.gradients)

    def has_changed(self) -> bool:
        """Whether the batch now gives something else than in `with_alone`."""
        return not self._agree(self.run(self.batches.together), self._together)

    def is_repeatable(self) -> bool:
        again = self.batches.of(range(len(self.batches.samples)))[0]
        return self._agree(self.run(self.batches.together), self.run(again))

    def cause_of(self, result: Comparison) -> str:
        """One of "documents", "mates" and "padding"."""
        if self.batches.is_packed:
            return "documents"
        if self.batches.only_stacked:
            return "mates"
        padded = result if result.way == PADDED else self.with_more_padding()
        if padded and padded.error > self.tolerance and not result.nan_alone:
            result.crosses = False  # the padding is why a scalar doesn't add up
        return "mates" if padded and padded.error <= self.tolerance else "padding"

    def _agree(self, first: Trace, second: Trace) -> bool:
        ours, theirs = (list(tensors_in(run.output)) for run in (first, second))
        same_shapes = [x.shape for x in ours] == [x.shape for x in theirs]
        errors = map(difference, ours, theirs)
        return same_shapes and all(error <= self.tolerance for error in errors)

    def _compare(
        self,
        result: Comparison,
        pairing: Pairing,
        actual: Trace,
        expected: list[Trace],
        gradients: bool,
    ) -> Comparison:
        finest = FINEST if all(run.pure_float64 for run in (actual, *expected)) else 1.0

        def error_of(ours: Tensor, theirs: Tensor) -> float:
            error = difference(ours, theirs)
            return error if error > self.tolerance else difference(ours, theirs, finest=finest)

        pairs, result.unseen = pairing.pairs, pairing.unseen
        result.compared, result.unsplit = len(pairs), pairing.unsplit
        for ours, theirs in pairs:
            if theirs.isnan().any() or (theirs.numel() > 0 and not theirs.isfinite().any()):
                result.nan_alone = "output"
            error = error_of(ours, theirs) if ours.shape == theirs.shape else math.inf
            result.output_error = max(result.output_error, error)
        errors = self._gradient_errors(pairs, result) if gradients else {}
        result.gradient_error = max(errors.values(), default=0.0)

        if result.output_error > self.tolerance:
            sides = self.batches.sides
            leak = first_leak(
                actual, expected, sides, lambda *xs: error_of(*xs) > self.tolerance, self.gradients
            )
            result.layer, result.in_loss = leak
        elif result.gradient_error > self.tolerance:  # it is at or after the last that it spoils
            spoilt = [name for name, error in errors.items() if error > self.tolerance]
            result.layer = spoilt[-1].rpartition(".")[0]
        return result

    def _gradient_errors(
        self, pairs: list[tuple[Tensor, Tensor]], result: Comparison
    ) -> dict[str, float]:
        """For each parameter, from one random direction on both sides of `pairs`."""
        pairs = [
            (a, b) for a, b in pairs if a.requires_grad and b.requires_grad and a.shape == b.shape
        ]
        named = {name: p for name, p in self.model.named_parameters() if p.numel()}
        if not pairs:
            result.unseen += ["gradients, since the output has none"] * bool(named)
            return {}
        generator = torch.Generator().manual_seed(0)
        directions = [torch.randn(ours.shape, generator=generator).to(ours) for ours, _ in pairs]
        sides = []
        for side in zip(*pairs, strict=True):
            self.model.zero_grad()
            torch.autograd.backward(side, directions)  # checkpointing refuses autograd.grad
            sides.append({n: p.grad.to_dense() for n, p in named.items() if p.grad is not None})
        ours, theirs = sides
        largest = [torch.linalg.vector_norm(g, math.inf).item() for g in theirs.values()]
        if any(map(math.isnan, largest)):
            result.nan_alone = result.nan_alone or "gradient"
        # A gradient that is zero in theory is all rounding, so each is measured against the others.
        floor, zero = 1e-3 * max(filter(math.isfinite, largest), default=0), torch.zeros(())
        return {
            name: difference(ours.get(name, zero), theirs.get(name, zero), floor) for name in named
        }

"""Compare one run of a model with the runs that it should equal: outputs, gradients, layers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .._core.records import fields_of, record_kind
from ..containers import Packed, Padded
from .matching import best_cut, difference
from .tracing import Trace, tensors_in, trace

Pair = tuple[Tensor, Tensor]  # a part of the output in the batch, and what it should equal


@dataclass
class Comparison:
    output_error: float = 0.0
    gradient_error: float = 0.0
    compared: int = 0  # outputs that could be split into samples
    unsplit: int = 0  # outputs that could not, such as a mean loss
    layer: str | None = None

    @property
    def error(self) -> float:
        return max(self.output_error, self.gradient_error)


def compare(
    model: nn.Module,
    forward: Callable[[Any], Any],
    batch: Any,
    references: Sequence[Any],
    sides: Sequence[str],
    tolerance: float,
) -> Comparison:
    """`batch` holds the samples of `references`, in their order."""
    result = Comparison()
    expected = [trace(model, lambda part=part: forward(part)) for part in references]  # type: ignore[misc]
    actual = trace(model, lambda: forward(batch))

    pairs: list[Pair] = []
    for found in _pair_up(actual.output, [run.output for run in expected], sides, tolerance):
        result.compared += found is not None
        result.unsplit += found is None
        if found:
            flat = [torch.cat([x.flatten() for x in column]) for column in zip(*found, strict=True)]
            same_size = all(a.numel() == b.numel() for a, b in found)
            result.output_error = max(
                result.output_error, difference(flat[0], flat[1]) if same_size else math.inf
            )
            pairs += [(flat[0], flat[1])] if same_size else []

    ours, theirs = _gradients(model, pairs)
    # A gradient that is zero in theory is all rounding, so each is measured against the others too.
    floor = 1e-3 * max(
        (g.nan_to_num(0, 0, 0).abs().max().item() for g in theirs.values()), default=0
    )
    errors = {name: difference(ours[name], theirs[name], floor) for name in theirs}
    result.gradient_error = max(errors.values(), default=0.0)

    if result.output_error > tolerance:
        result.layer = _first_leak(actual, expected, sides, tolerance)
    elif result.gradient_error > tolerance:  # the fault is at or after the last parameter it spoils
        result.layer = [n for n, error in errors.items() if error > tolerance][-1].rpartition(".")[
            0
        ]
    return result


def _pair_up(
    batched: Any, alone: list[Any], sides: Sequence[str], tolerance: float
) -> Iterator[list[Pair] | None]:
    """For each tensor in the output, its parts beside their counterparts; None if it has none."""
    if isinstance(batched, int | float):
        batched, alone = torch.tensor(batched), [torch.tensor(value) for value in alone]
    if isinstance(batched, Padded | Packed):
        batched, alone = batched.unbind(), [part.unbind() for part in alone]
    if hasattr(batched, "batch_sizes"):  # a PackedSequence
        batched, alone = next(tensors_in(batched)), [next(tensors_in(part)) for part in alone]

    if isinstance(batched, Tensor):
        if batched.dim() == 0 and len(alone) > 1:
            total = torch.stack(alone).sum()
            yield [(batched, total)] if difference(batched, total) <= tolerance else None
        else:
            cut = best_cut(batched, alone, sides)
            yield list(zip(cut[1](batched), alone, strict=True)) if cut else None
    elif isinstance(batched, list | tuple) and len(batched) == sum(map(len, alone)):
        for entry, own in zip(batched, (entry for part in alone for entry in part), strict=True):
            yield from _pair_exactly(entry, own, sides, tolerance)
    elif isinstance(batched, list) or record_kind(type(batched)):
        columns = [fields_of(part) for part in alone]
        for key, value in fields_of(batched).items():
            if all(key in column for column in columns):
                yield from _pair_up(value, [column[key] for column in columns], sides, tolerance)
            else:
                yield None


def _pair_exactly(
    entry: Any, own: Any, sides: Sequence[str], tolerance: float
) -> Iterator[list[Pair] | None]:
    """One sample's own entry in a list. A list of numbers, such as token ids, must be as long."""
    if isinstance(entry, list) and all(isinstance(x, int | float) for x in [*entry, *own]):
        yield [(torch.tensor(entry), torch.tensor(own))]
    elif isinstance(entry, str):
        yield [(torch.tensor(entry == own), torch.tensor(True))]
    elif isinstance(entry, Tensor) and best_cut(entry, [own], sides) is None:
        yield [(entry, own)]
    else:
        yield from _pair_up(entry, [own], sides, tolerance)


def _gradients(model: nn.Module, pairs: list[Pair]) -> list[dict[str, Tensor]]:
    """The parameters' gradients from each side of `pairs`, for one random direction."""
    pairs = [pair for pair in pairs if pair[0].requires_grad and pair[1].requires_grad]
    generator = torch.Generator().manual_seed(0)
    directions = [torch.randn(ours.shape, generator=generator).to(ours) for ours, _ in pairs]
    sides = []
    for side in (0, 1):
        model.zero_grad()
        if pairs:  # not autograd.grad, which reentrant checkpointing refuses
            torch.autograd.backward([pair[side] for pair in pairs], directions)
        sides.append(
            {
                name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
                for name, p in model.named_parameters()
                if p.numel()
            }
        )
    return sides


def _first_leak(
    actual: Trace, expected: list[Trace], sides: Sequence[str], tolerance: float
) -> str:
    for key, seen in actual.seen.items():
        name = key[0]
        if any(run.calls[name] != actual.calls[name] or key not in run.seen for run in expected):
            continue  # called once per sample or per step, so the calls don't pair up
        own = [run.seen[key] for run in expected]
        # What the output doesn't use, such as an RNN's ignored last state, does no harm.
        if seen.used or any(entry.used for entry in own):
            cut = best_cut(seen.value, [entry.value for entry in own], sides)
            if cut and cut[0] > tolerance:
                return seen.blame
    return ""

"""Once the outputs agree: are the batch's gradients made of those of its samples alone?"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.nested import Path, data_of
from .outputs import leaves_of

_PROBES = 64  # output values of each sample, from which a backward pass starts
_BINS = 31  # sums that stand for a parameter's gradient. A prime cuts across its rows and heads.


@dataclass
class GradientError:
    error: float
    parameter: str  # the last one that is off, so the leak is in its module or after it
    is_of_scalar: bool


def gradient_errors(
    model: nn.Module, batched: Any, alone: list[Any], rounding: float, tolerance: float
) -> Iterator[GradientError]:
    """One for all the tensors of the output together, and one for each scalar such as a loss."""
    weights = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not weights:
        return
    scalars, own_scalars = _scalars_in(batched), [_scalars_in(each) for each in alone]
    for path, scalar in scalars.items():
        if all(path in own for own in own_scalars):
            own = np.stack([_gradients(own[path], weights) for own in own_scalars])
            actual = _gradients(scalar, weights)
            errors = [_errors(actual, own.sum(0)), _errors(actual, _nearest_mean(actual, own))]
            yield _summary(min(errors, key=np.max), list(weights), tolerance, is_of_scalar=True)

    together = _joined(batched)
    ours, theirs = [], []
    for own_values in map(_joined, alone):
        here, there = _same_values(own_values, together, rounding)
        ours.append(together[there])
        theirs.append(own_values[here])
    if sum(map(len, ours)):
        direction = torch.as_tensor(np.random.default_rng(0).normal(size=sum(map(len, ours))))
        actual = _gradients(torch.cat(ours) @ direction, weights)
        expected = _gradients(torch.cat(theirs) @ direction, weights)
        yield _summary(_errors(actual, expected), list(weights), tolerance, is_of_scalar=False)


def _with_gradient(output: Any) -> Iterator[tuple[Path, Tensor]]:
    for path, leaf in leaves_of(output):
        for x in data_of(leaf):
            if x.requires_grad and x.is_floating_point() and x.layout == torch.strided:
                yield path, x


def _scalars_in(output: Any) -> dict[Path, Tensor]:
    return {path: x for path, x in _with_gradient(output) if x.numel() == 1}


def _joined(output: Any) -> Tensor:
    parts = [x.flatten().cpu().double() for _, x in _with_gradient(output)]
    return torch.cat([torch.empty(0, dtype=torch.float64), *parts])


def _same_values(own: Tensor, batched: Tensor, rounding: float) -> tuple[list[int], list[int]]:
    """The places of a few values that occur exactly once in the batch, whatever its layout."""
    ours, theirs = own.detach().numpy(), batched.detach().numpy()
    order = np.argsort(theirs)
    places = np.random.default_rng(0).permutation(len(ours))[:_PROBES]
    margins = np.abs(ours[places]) * rounding
    starts, ends = np.searchsorted(theirs[order], [ours[places] - margins, ours[places] + margins])
    is_unique = ends - starts == 1
    return places[is_unique].tolist(), order[starts[is_unique]].tolist()


def _gradients(scalar: Tensor, weights: dict[str, nn.Parameter]) -> np.ndarray:
    """[parameters, bins], since a large model has no room for a whole gradient per sample."""
    for weight in weights.values():
        weight.grad = None
    scalar.backward(retain_graph=True)  # checkpointing refuses autograd.grad
    sums = np.zeros((len(weights), _BINS))
    for row, weight in enumerate(weights.values()):
        if weight.grad is not None:
            flat = weight.grad.to_dense().real.flatten()
            bins = F.pad(flat, (0, -len(flat) % _BINS)).view(-1, _BINS)
            sums[row] = bins.sum(0).cpu().double().numpy()
    return sums


def _nearest_mean(actual: np.ndarray, own: np.ndarray) -> np.ndarray:
    """The weights of a mean, such as token counts, are unknown. So they are fitted."""
    # With any mix of these steps away from the first sample, the weights still add up to 1.
    steps = (own - own[0]).reshape(len(own), -1).T
    shares = np.linalg.lstsq(steps, (actual - own[0]).ravel(), rcond=None)[0]
    return own[0] + (steps @ shares).reshape(actual.shape)


def _errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    # A gradient that is zero in theory is all rounding, so each is measured against the others too.
    sizes = np.abs(expected).max(1).clip(min=1e-3 * np.abs(expected).max() or 1)
    return np.nan_to_num(np.abs(actual - expected).max(1) / sizes, nan=np.inf, posinf=np.inf)


def _summary(
    errors: np.ndarray, names: list[str], tolerance: float, is_of_scalar: bool
) -> GradientError:
    spoilt = [name for name, error in zip(names, errors, strict=True) if error > tolerance]
    return GradientError(float(errors.max()), spoilt[-1] if spoilt else "", is_of_scalar)

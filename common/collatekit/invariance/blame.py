"""Find the first module in which a sample's real positions differ from its own alone."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .matching import best_cut, joined
from .tracing import Seen, Trace


def first_leak(
    actual: Trace,
    expected: list[Trace],
    sides: Sequence[str],
    differ: Callable[[Tensor, Tensor], bool],
    knows_use: bool,
) -> tuple[str, bool]:
    """The module's name, and whether all was right up to a loss function.

    With `knows_use`, a backward pass has marked the positions that each output alone depends on.
    Others do no harm, such as an RNN's ignored last state, or the tail that a causal net cuts off.
    """
    for place, (key, seen) in enumerate(actual.seen.items()):
        name = key[0]
        if any(run.calls[name] != actual.calls[name] or key not in run.seen for run in expected):
            continue  # called once per sample or per step, so the calls don't pair up
        own = [run.seen[key] for run in expected]
        cut = best_cut(seen.value, [entry.value for entry in own], sides)
        if cut and cut[0] and not _is_table(own):
            used = joined(entry.used(knows_use) for entry in own)
            if differ(joined(cut[1](seen.value))[used], joined(entry.value for entry in own)[used]):
                return seen.blame, place >= actual.loss_at
    return "", actual.loss_at <= len(actual.seen)


def _is_table(own: list[Seen]) -> bool:
    """Fixed values by position, as rotary angles are. A shift in them may rightly cancel out."""
    if len(own) < 2 or any(entry.has_gradient for entry in own):
        return False
    corner = tuple(map(slice, map(min, *(entry.value.shape for entry in own))))
    return all(torch.equal(entry.value[corner], own[0].value[corner]) for entry in own)

"""What the engine has to remember from one torch call to the next, for one forward pass.

A rule sees only its own arguments. What else it needs to know, it asks `current_pass()`, which each
thread has for itself:

    >>> with forward_pass(ForwardPass(batch_size=4)):
    ...     current_pass().batch_size
    4
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary


@dataclass
class ForwardPass:
    batch_size: int = 1
    # Whether the model can have the batch size as a bare int: from `len(x)`, or from a plain
    # argument. Only then may a plain size that equals the batch size be taken for the batch.
    may_know_batch_size: bool = True
    # Whether a module that ran alone gave a tensor with no batch dim, whatever its sizes are.
    has_lost_the_batch_dim: bool = False
    # The sizes that a cache has taken for plain ints, and which it may hand back as those.
    cached_sizes: dict[int, Any] = field(default_factory=dict)
    # For each tensor that the model goes through row by row, the rows that it has yet to take.
    unvisited_rows: list[set[int]] = field(default_factory=list)
    # In a trial, the modules that run alone take their samples forwards (1) or backwards (-1).
    trial_order: int | None = None

    # The rest is for totals.py. The storages that hold values of several samples, and in what way.
    mixed: WeakKeyDictionary[Any, Any] = field(default_factory=WeakKeyDictionary)
    # Whether a total has become a Python number, and the numbers that have met the samples since.
    has_read_a_total: bool = False
    numbers_after_total: list[float] = field(default_factory=list)
    # In a trial, each total is changed by about this share as it becomes a Python number.
    perturbation: float | None = None

    @property
    def may_guess_the_batch_dim(self) -> bool:
        return self.may_know_batch_size and not self.has_lost_the_batch_dim


_CURRENT: ContextVar[ForwardPass | None] = ContextVar("forward_pass", default=None)


def in_forward_pass() -> bool:
    return _CURRENT.get() is not None


def current_pass() -> ForwardPass:
    """A hook or a checkpoint may run after the pass has ended. It then gets one that is blank."""
    return _CURRENT.get() or ForwardPass()


@contextmanager
def forward_pass(notes: ForwardPass) -> Iterator[ForwardPass]:
    token = _CURRENT.set(notes)
    try:
        yield notes
    finally:
        _CURRENT.reset(token)

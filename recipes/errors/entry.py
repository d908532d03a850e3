"""An entry of the error index: a case for `examplekit.cases`, laid out so that it can be printed.

def name():
    '''The cause.'''
    samples = ...          # the setup, in plain torch
    with fails():          # the fault; for a silent one, the statement `wrong = ...`
        ...
    ...                    # the fix in plain torch, with an assertion
    # With collatekit
    ...                    # the same with the library, where it has something to add
    return wrong, right    # only for a silent fault
"""

import inspect
import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from examplekit.cases import fails, observe

__all__ = ["ENTRIES", "Entry", "close", "entry", "fails"]

Function = Callable[[], Any]


@dataclass(frozen=True)
class Entry:
    function: Function
    title: str  # the message to search for, or the symptom
    needs: str = ""  # "fork", "cuda" or a package

    @property
    def is_silent(self) -> bool:
        return "return wrong, right" in inspect.getsource(self.function)

    @property
    def can_run(self) -> bool:
        forks = "fork" in multiprocessing.get_all_start_methods()
        known = {"": True, "fork": forks, "cuda": forks and torch.cuda.is_available()}
        return known[self.needs] if self.needs in known else bool(find_spec(self.needs))

    def run(self) -> str:
        """What it shows today. Raises if it no longer fails, or if a fix no longer works."""
        outcome = observe(self.function, None if self.is_silent else self.title, let_raise=True)
        assert outcome.as_described, f"{self.function.__name__} no longer fails so: {outcome}"
        return outcome.error or "wrong: {}\nright: {}".format(*outcome.values)


ENTRIES: list[Entry] = []


def entry(title: str, needs: str = "") -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        ENTRIES.append(Entry(function, title, needs))
        return function

    return register


def close(actual: torch.Tensor, expected: Any) -> bool:
    return torch.allclose(actual, torch.as_tensor(expected, dtype=actual.dtype), atol=1e-4)

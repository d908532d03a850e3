"""An entry of the error index: a function laid out so that it can be cut into blocks.

def name():
    '''The cause.'''
    samples = ...          # the setup, in plain torch
    with fails():          # the fault; for a silent one, the statement `wrong = ...`
        ...
    ...                    # the fix in plain torch, with an assertion
    # With collatekit
    ...                    # the same with the library, where it has something to add
    return wrong, right    # only for a silent fault, or one that only logs a warning
"""

import inspect
import multiprocessing
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from examplekit.cases import fails

__all__ = ["ENTRIES", "Entry", "Pair", "entry", "fails"]

Function = Callable[[], Any]
Pair = tuple[Any, Any]  # the wrong value and the right one


@dataclass(frozen=True)
class Entry:
    function: Function
    message: str = ""  # what everyone's error says, with " ... " where their own numbers stand
    symptom: str = ""  # what one sees of a silent fault, or when the message has this cause
    needs: str = ""  # "fork", "linux", "cuda" or a package

    @property
    def raises(self) -> bool:
        return "with fails():" in inspect.getsource(self.function)

    @property
    def can_run(self) -> bool:
        forks = "fork" in multiprocessing.get_all_start_methods()
        known = {
            "": True,
            "fork": forks,
            "linux": sys.platform == "linux",
            "cuda": forks and torch.cuda.is_available(),
        }
        return known[self.needs] if self.needs in known else bool(find_spec(self.needs))

    def is_reported_by(self, text: str) -> bool:
        pattern = ".*".join(re.escape(part) for part in self.message.split(" ... "))
        return re.search(pattern, text) is not None


ENTRIES: list[Entry] = []


def entry(message: str = "", symptom: str = "", needs: str = "") -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        ENTRIES.append(Entry(function, message, symptom, needs))
        return function

    return register

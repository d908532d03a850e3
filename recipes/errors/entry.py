"""An entry is a function. Its docstring gives the cause, and its assertions check the fix.

An error's entry fails inside `with fails(...)`, and the lines after that block are the fix.
A silent fault's entry ends in `return wrong, right`.
"""

import inspect
import multiprocessing
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

Function = Callable[[], Any]
_raised: list[str] = []


@dataclass(frozen=True)
class Entry:
    function: Function
    title: str  # the message to search for, or the symptom
    needs: str = ""  # "fork" or "cuda"

    @property
    def is_silent(self) -> bool:
        return "return wrong, right" in inspect.getsource(self.function)

    @property
    def can_run(self) -> bool:
        forks = "fork" in multiprocessing.get_all_start_methods()
        return {"": True, "fork": forks, "cuda": forks and torch.cuda.is_available()}[self.needs]

    def run(self) -> str:
        """What it shows today. Raises if it no longer fails, or if its fix no longer works."""
        torch.manual_seed(0)
        _raised.clear()
        result = self.function()
        if self.is_silent:
            wrong, right = map(_shown, result)
            assert wrong != right, f"{self.function.__name__} no longer goes wrong"
            return f"wrong: {wrong}\nright: {right}"
        [message] = _raised
        assert self.title in message, f"torch now says: {message}"
        return message


ENTRIES: list[Entry] = []


def entry(title: str, needs: str = "") -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        ENTRIES.append(Entry(function, title, needs))
        return function

    return register


@contextmanager
def fails() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        lines = str(error).strip().splitlines()
        name = f"{type(error).__name__}: "
        # A worker's error comes at the end of its traceback.
        line = lines[-1].removeprefix(name) if "Original Traceback" in str(error) else lines[0]
        _raised.append(name + re.sub(r"/torch_\w+|0x[0-9a-f]+", "...", line))
        traceback.clear_frames(error.__traceback__)  # which ends the failed loader's workers
    else:
        raise AssertionError("this no longer fails")


def close(actual: torch.Tensor, expected: Any) -> bool:
    return torch.allclose(actual, torch.as_tensor(expected, dtype=actual.dtype), atol=1e-4)


def _shown(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        value = (value.double().round(decimals=4) if value.is_floating_point() else value).tolist()
    return str(value)

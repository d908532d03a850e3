"""Make a script's set-up come out the same in every run, however it seeds or fails to."""

import io
import json
import os
import random
import sys
import zlib
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from functools import wraps
from numbers import Integral
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch

# Taken before they are patched, so that reseed() is not recorded.
_SEED_GLOBAL_GENERATORS = (random.seed, np.random.seed, torch.manual_seed)

# How often each line has asked the system for a seed.
_requests: Counter[str] = Counter()


def reseed() -> None:
    """Put the global generators, and those that are made without a seed, into one fixed state."""
    for seed in _SEED_GLOBAL_GENERATORS:
        seed(0)
    _requests.clear()


def make_repeatable(record: Path) -> None:
    """Fix every missing seed. Write the script's own seeds to `record`, or replay them from it.

    A seed may come from the clock, so later runs use those of the first, line by line.
    """
    reseed()
    repeat = _recorder(record)

    seed_python = random.Random.seed

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        if a is None and _caller().f_globals.get("__name__") != "tempfile":
            a = _fixed_seed()
        else:
            a = repeat(a)
        seed_python(self, a, version)

    random.Random.seed = seed  # type: ignore[method-assign]
    random.seed = seed.__get__(random.seed.__self__)  # type: ignore[attr-defined]

    def with_repeated_seed(function: Callable[..., Any]) -> Any:
        return wraps(function)(lambda seed=None: function(repeat(seed)))

    class RandomState(np.random.RandomState, metaclass=_standing_in_for(np.random.RandomState)):  # type: ignore[metaclass]
        def __init__(self, seed: Any = None) -> None:
            super().__init__(repeat(seed))

    # Every NumPy generator that has no seed gets one from this function.
    np.random.bit_generator.randbits = lambda bits: _fixed_seed()  # type: ignore[attr-defined]
    np.random.seed = with_repeated_seed(np.random.seed)
    np.random.default_rng = with_repeated_seed(np.random.default_rng)
    np.random.RandomState = RandomState  # type: ignore[misc]

    class Generator(torch.Generator, metaclass=_standing_in_for(torch.Generator)):  # type: ignore[metaclass]
        def manual_seed(self, seed: int) -> torch.Generator:
            return super().manual_seed(repeat(seed))

        def seed(self) -> int:
            return super().manual_seed(_fixed_seed()).initial_seed()

    seed_torch = torch.manual_seed
    torch.manual_seed = torch.random.manual_seed = with_repeated_seed(seed_torch)
    torch.seed = torch.random.seed = lambda: seed_torch(_fixed_seed()).initial_seed()
    torch.Generator = Generator  # type: ignore[misc]


def _recorder(record: Path) -> Callable[[Any], Any]:
    """A function from the seed that the script passes to the one that its first run passed."""
    recorded: defaultdict[str, deque[Any]] = defaultdict(deque)
    if record.exists():
        for entry in record.read_text().splitlines():
            line, seed = json.loads(entry)
            recorded[line].append(seed)
    # Unbuffered, since the run ends with os._exit. The guards leave a FileIO alone.
    file = io.FileIO(record, "a")
    process = os.getpid()

    def repeat(seed: Any) -> Any:
        if not isinstance(seed, Integral | float | str):
            return seed
        if os.getpid() != process or not _in_set_up():
            return seed
        line = _calling_line()
        if recorded[line]:
            return recorded[line].popleft()
        plain = int(seed) if isinstance(seed, Integral) else seed
        file.write(json.dumps([line, plain]).encode() + b"\n")
        return seed

    return repeat


def _in_set_up() -> bool:
    """False while a sample or a batch is made. Its seed may be its index, and runs draw others."""
    frame: FrameType | None = _caller()
    while frame and frame.f_code.co_name != "run_script":
        in_doctor = frame.f_globals.get("__package__") == __package__
        if in_doctor or frame.f_code.co_name in ("__getitem__", "__getitems__"):
            return False
        frame = frame.f_back
    return True


def _fixed_seed() -> int:
    """A seed that differs from call to call, and not from run to run."""
    line = _calling_line()
    _requests[line] += 1
    return zlib.crc32(f"{line} {_requests[line]}".encode())


def _calling_line() -> str:
    frame = _caller()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _caller() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "random"):
        frame = frame.f_back
    return frame


def _standing_in_for(original: type) -> type:
    """The metaclass for a subclass that replaces a built-in class, which can't be patched."""

    class StandIn(type(original)):  # type: ignore[misc]
        def __init__(cls, *arguments: Any) -> None:
            super().__init__(*arguments)
            if cls.__base__ is original:  # so that pickle finds it
                cls.__qualname__ = original.__name__
                cls.__module__ = "torch" if original is torch.Generator else "numpy.random"

        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(original if cls.__base__ is original else cls, instance)

    return StandIn

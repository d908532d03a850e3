"""Run code that is meant to fail, and show for each case the failure, the cause and the fix.

A case is a function. It raises, or it fails inside `with fails():` and goes on to its fix, or it is
silent and returns a wrong and a right value. `observe` runs all three kinds, for each example's
`broken.py` and for the error index.
"""

import inspect
import re
import sys
import textwrap
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import torch
import tyro

from .args import parse
from .errors import UserError


class Mismatch(NamedTuple):
    """What a silent case returns."""

    wrong: torch.Tensor
    right: torch.Tensor


class Outcome(NamedTuple):
    error: str | None  # its type, and the line of its message that matters
    values: tuple[str, ...]  # the wrong and the right one, of a silent case
    as_described: bool


Faulty = Callable[[], object]
_caught: list[tuple[str, str]] = []  # by `fails`, in the case that runs: summary and whole message


@contextmanager
def fails() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _caught.append(_describe(error))
        traceback.clear_frames(error.__traceback__)  # which ends a failed loader's workers
    else:
        raise AssertionError("this no longer fails")


def observe(function: Faulty, raises: str | None, let_raise: bool = False) -> Outcome:
    """`raises` is part of the message to expect, or None for a case that fails silently."""
    torch.manual_seed(0)
    _caught.clear()
    try:
        result = function()
    except Exception as error:
        if let_raise:
            raise
        _caught[:], result = [_describe(error)], None
    if _caught:
        [(summary, message)] = _caught
        return Outcome(summary, (), raises is not None and raises in message)
    if not isinstance(result, tuple):
        return Outcome(None, (), False)
    return Outcome(None, tuple(map(_rounded, result)), raises is None and _differ(*result))


@dataclass(frozen=True)
class Case:
    run: Faulty
    raises: str | None  # part of torch's message; None for a case that fails silently
    cause: str
    fix: str

    @property
    def name(self) -> str:
        return self.run.__name__.replace("_", "-")

    @property
    def summary(self) -> str:
        return inspect.getdoc(self.run) or ""


class Cases(list[Case]):
    def add(self, *, cause: str, fix: str, raises: str | None = None) -> Callable[[Faulty], Faulty]:
        def register(function: Faulty) -> Faulty:
            self.append(Case(function, raises, cause, fix))
            return function

        return register


@dataclass
class BrokenArgs:
    """Run every way in which this example fails."""

    case: tyro.conf.Positional[str | None] = None
    """Run only this case."""
    let_raise: Annotated[bool, tyro.conf.arg(name="raise")] = False
    """Let torch's traceback through."""
    list: bool = False
    """List the cases."""


def run_cases(
    cases: Sequence[Case],
    argv: Sequence[str] | None = None,
    epilogue: Callable[[], None] | None = None,
) -> None:
    """`epilogue` prints what else belongs in a run of all the cases."""
    args = parse(BrokenArgs, argv)
    chosen = [c for c in cases if args.case is None or c.name == args.case.replace("_", "-")]
    if not chosen:
        names = ", ".join(case.name for case in cases)
        raise UserError(f"There is no case called {args.case}. The cases are: {names}.")
    if args.list:
        width = max(len(case.name) for case in chosen)
        print("\n".join(f"{case.name:{width}}  {case.summary}" for case in chosen))
        return
    surprises = [case.name for case in chosen if not _show(case, args.let_raise)]
    if epilogue and args.case is None:
        epilogue()
    print(f"{len(chosen) - len(surprises)} of {len(chosen)} cases failed as described.")
    if surprises:
        sys.exit(f"With torch {torch.__version__}, these did not: {', '.join(surprises)}.")


def _show(case: Case, let_raise: bool) -> bool:
    """Print one case, and return whether it failed as described."""
    source = inspect.getsource(case.run).split('"""\n', 1)[1]  # what follows the docstring
    print(f"=== {case.name}: {case.summary}\n{source}", flush=True)
    outcome = observe(case.run, case.raises, let_raise)
    print(f"  raised: {outcome.error or 'nothing'}")
    if outcome.values:
        print("  wrong:  {}\n  right:  {}".format(*outcome.values))
    for label, text in (("cause:", case.cause), ("fix:", case.fix)):
        print(textwrap.fill(text, 100, initial_indent=f"  {label:8}", subsequent_indent=" " * 10))
    print()
    return outcome.as_described


def _describe(error: Exception) -> tuple[str, str]:
    name, message = f"{type(error).__name__}: ", str(error).strip()
    lines = message.splitlines() or [""]
    # A worker's error ends its traceback; any other starts with what matters.
    line = lines[-1].removeprefix(name) if "Original Traceback" in message else lines[0]
    return name + re.sub(r"/torch_\w+|0x[0-9a-f]+", "...", line), name + message


def _differ(wrong: Any, right: Any) -> bool:
    if isinstance(wrong, torch.Tensor) and wrong.shape == right.shape:
        return not torch.allclose(wrong, right, atol=1e-4, equal_nan=True)
    return _rounded(wrong) != _rounded(right)


def _rounded(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        value = (value.double().round(decimals=4) if value.is_floating_point() else value).tolist()
    return str(value)

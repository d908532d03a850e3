"""Run code that is meant to fail, and show for each case the failure, the cause and the fix.

A case in an example's `broken.py` is laid out so that it can be printed:

    @CASES.add(raises="part of torch's message")  # a silent case has no `raises`
    def name() -> Values:
        '''What goes wrong.'''
        with fails():  # a silent case has `wrong = ...` instead
            ...

        # Cause: Why it goes wrong.
        # Fix: What to do.
        fixed = ...
        return Values(right, fixed)

The error index shares `fails`, and runs its entries with `observe`.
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
from torch import Tensor

from .args import parse
from .errors import UserError

TOLERANCE = 1e-4

_caught: list[Exception] = []  # by `fails`, in the case that is running


@contextmanager
def fails() -> Iterator[None]:
    """The lines inside must raise. Their error is kept, and the case goes on to its fix."""
    try:
        yield
    except Exception as error:
        _caught.append(error)
        traceback.clear_frames(error.__traceback__)  # which ends a failed loader's workers
    else:
        raise AssertionError("this no longer fails")


class Outcome(NamedTuple):
    error: str | None  # its type, and the line of its message that matters
    values: tuple[str, ...]  # the wrong and the right one, of a silent case
    as_described: bool


def observe(function: Callable[[], object], raises: str | None, let_raise: bool = False) -> Outcome:
    """Run `function`, and say how it failed.

    Args:
        function: It raises, fails inside `with fails():`, or returns a wrong and a right value.
        raises: Part of the message to expect, or None if it fails silently.
        let_raise: Let an error through that is raised outside `with fails():`.
    """
    torch.manual_seed(0)
    _caught.clear()
    try:
        result = function()
    except Exception as error:
        if let_raise:
            raise
        _caught[:] = [error]
    if _caught:
        [caught] = _caught
        message = f"{type(caught).__name__}: {caught}"
        return Outcome(_describe(caught), (), raises is not None and raises in message)
    if not isinstance(result, tuple):
        return Outcome(None, (), False)
    return Outcome(None, tuple(map(_rounded, result)), raises is None and _differ(*result))


class Values(NamedTuple):
    """What a case returns. `right` is found without the fix, as from the sample alone."""

    right: Tensor
    fixed: Tensor
    wrong: Tensor | None = None  # only in a silent case


class Trial(NamedTuple):
    """One run of a case, as lines to print."""

    failure: list[str]  # torch's message, or the wrong and the right value
    proof: list[str]  # the fixed value, and whether it holds


class Surprise(AssertionError):
    """A case didn't fail as described, or its fix doesn't hold."""


@dataclass(frozen=True)
class Case:
    function: Callable[[], Values]
    raises: str | None  # part of torch's message; None for a case that fails silently

    @property
    def name(self) -> str:
        return self.function.__name__.replace("_", "-")

    @property
    def summary(self) -> str:
        return inspect.getdoc(self.function) or ""

    def parts(self) -> tuple[str, str, str, str]:
        """From the source: the faulty lines, the cause, the fix in words, and the fixed lines."""
        source = textwrap.dedent(inspect.getsource(self.function))
        body = source.split('"""\n', 1)[1]  # what follows the docstring
        body = body.rpartition("    return Values(")[0]
        faulty, rest = body.split("    # Cause: ")
        cause, rest = rest.split("\n    # Fix: ")
        fix, fixed = re.split(r"\n(?!    # )", rest, maxsplit=1)  # where the comment ends
        cause, fix = cause.replace("\n    # ", " "), fix.replace("\n    # ", " ")
        return faulty.rstrip(), cause, fix, fixed.rstrip()

    def run(self) -> Trial:
        """Raises `Surprise` unless the case fails as described and its fix gives what is right."""
        torch.manual_seed(0)
        _caught.clear()
        right, fixed, wrong = self.function()

        if self.raises is None:
            if wrong is None or not _differ(wrong, right):
                raise Surprise(f"It should give a wrong value, but gave {_rounded(wrong)}.")
            failure = [labelled("wrong", _rounded(wrong)), labelled("right", _rounded(right))]
            proof = []
        else:
            if not any(self.raises in str(error) for error in _caught):
                raise Surprise(f'It should raise "{self.raises}", but raised {_caught}.')
            failure = [f"  raised: {_describe(_caught[0])}"]  # on one line, so it can be searched
            proof = [labelled("right", _rounded(right))]

        if fixed.shape != right.shape or not ((fixed - right).abs() <= TOLERANCE).all():
            raise Surprise(f"The fix gives {_rounded(fixed)}, but {_rounded(right)} is right.")
        proof += [labelled("fixed", _rounded(fixed)), "  The fix holds on the same samples."]
        return Trial(failure, proof)


class Cases(list[Case]):
    def add(self, raises: str | None = None) -> Callable[[Callable[[], Values]], Case]:
        """Make a function a case. `raises` is part of torch's message, unless it fails silently."""

        def register(function: Callable[[], Values]) -> Case:
            self.append(Case(function, raises))
            return self[-1]

        return register


@dataclass
class BrokenArgs:
    """Run every way in which this example fails, and then its fix."""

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
    passed = len(chosen) - len(surprises)
    print(f"{passed} of {len(chosen)} cases failed as described, and their fixes hold.")
    if surprises:
        sys.exit(f"With torch {torch.__version__}, these did not: {', '.join(surprises)}.")


def labelled(label: str, text: str) -> str:
    return textwrap.fill(text, 100, initial_indent=f"  {label + ':':8}", subsequent_indent=" " * 10)


def _show(case: Case, let_raise: bool) -> bool:
    """Print one case, and return whether it failed as described and its fix held."""
    faulty, cause, fix, fixed = case.parts()
    print(f"=== {case.name}: {case.summary}\n{faulty}\n", flush=True)
    try:
        trial = case.run()
    except Exception as error:
        if let_raise:
            raise
        print(labelled("FAILED", _describe(error)), end="\n\n")
        return False
    if let_raise and _caught:
        raise _caught[0]
    print(*trial.failure, labelled("cause", cause), labelled("fix", fix), sep="\n")
    print(f"\n{fixed}\n")
    print(*trial.proof, sep="\n", end="\n\n")
    return True


def _describe(error: Exception) -> str:
    name, message = f"{type(error).__name__}: ", str(error).strip()
    lines = message.splitlines() or [""]
    # A worker's error ends its traceback; any other starts with what matters.
    line = lines[-1].removeprefix(name) if "Original Traceback" in message else lines[0]
    return name + re.sub(r"/torch_\w+|0x[0-9a-f]+", "...", line)


def _differ(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and first.shape == second.shape:
        return not torch.allclose(first, second, atol=TOLERANCE, equal_nan=True)
    return _rounded(first) != _rounded(second)


def _rounded(value: Any) -> str:
    if isinstance(value, Tensor):
        value = (value.double().round(decimals=4) if value.is_floating_point() else value).tolist()
    return str(value)

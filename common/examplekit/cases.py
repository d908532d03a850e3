"""Run an example's broken cases, and show for each the code, the failure, the cause and the fix."""

import inspect
import sys
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
import tyro

from .args import parse
from .errors import UserError


class Mismatch(NamedTuple):
    """What a silent case returns."""

    wrong: torch.Tensor
    right: torch.Tensor


Faulty = Callable[[], object]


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
    torch.manual_seed(0)
    try:
        result = case.run()
    except Exception as error:
        if let_raise:
            raise
        message = str(error).strip()
        # A worker's error ends its traceback; any other starts with what matters.
        in_worker = "Original Traceback" in message
        line = message.splitlines()[-1 if in_worker else 0].removeprefix(
            f"{type(error).__name__}: "
        )
        print(f"  raised: {type(error).__name__}: {line}")
        as_described = case.raises is not None and case.raises in message
    else:
        as_described = False
        print("  raised: nothing")
        if isinstance(result, Mismatch):
            print(f"  wrong:  {_numbers(result.wrong)}\n  right:  {_numbers(result.right)}")
            same = result.wrong.shape == result.right.shape and torch.allclose(*result, atol=1e-4)
            as_described = case.raises is None and not same
    for label, text in (("cause:", case.cause), ("fix:", case.fix)):
        print(textwrap.fill(text, 100, initial_indent=f"  {label:8}", subsequent_indent=" " * 10))
    print()
    return as_described


def _numbers(tensor: torch.Tensor) -> str:
    rounded = tensor.double().round(decimals=4) if tensor.is_floating_point() else tensor
    return str(rounded.tolist())

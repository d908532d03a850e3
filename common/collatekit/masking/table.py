"""The table from torch functions to their rules, and the refusal."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

Func = Callable[..., Any]
Call = tuple[tuple[Any, ...], dict[str, Any]]  # its arguments, by position and by name
Handler = TypeVar("Handler", bound=Func)

HANDLERS: dict[Func, Func] = {}
# Quicker rules, for a call that can work on the real rows alone. They are asked first.
ROW_HANDLERS: dict[Func, Func] = {}

# What dispatch has to know about a rule.
TAKES_SEVERAL_TENSORS: set[Func] = set()  # it looks at all its tensors, and not only at the first
POSITIONWISE: set[Func] = set()  # it never reads one position to compute another
READS_NO_VALUES: set[Func] = set()
RUNS_MODEL_CODE: set[Func] = set()

# Those of this forward pass, so that one counts even if the model catches it.
REFUSALS: ContextVar[list["UnsupportedOperation"]] = ContextVar("refusals")


class UnsupportedOperation(RuntimeError):
    """`masked` can't give each sample the result that it would give alone.

    The message names the module, the operation and a way past it. It is raised even if the model
    catches it on the way.
    """

    operation: str | None = None  # the torch call that was refused, if it was one
    alone: str | list[str] | None = None  # the `alone=` that gets past it, if one was found

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        REFUSALS.get([]).append(self)


class NeedsOneNumber(UnsupportedOperation):
    """Python or torch asks for one number, and the samples' sizes differ."""


def withdraw(refusal: UnsupportedOperation) -> None:
    """Another exact way has been found, so this refusal no longer counts."""
    refusals = REFUSALS.get([])
    if refusal in refusals:
        refusals.remove(refusal)


def refusing(function: Func, /, *args: Any, **kwargs: Any) -> Any:
    """Call it, and raise a refusal that it caught, or that it wrapped in an error of its own."""
    refusals: list[UnsupportedOperation] = []
    token = REFUSALS.set(refusals)
    try:
        output = function(*args, **kwargs)
    except UnsupportedOperation:
        raise
    except Exception as error:
        if not refusals:
            raise
        raise refusals[0].with_traceback(error.__traceback__) from error
    finally:
        REFUSALS.reset(token)
    if refusals:
        raise refusals[0]
    return output


def named(*entries: str | Func) -> list[Func]:
    """Every form that torch has of each name, separated by spaces: function, method, property."""
    spaces = (torch, Tensor, F, torch.special, torch.linalg)
    found: list[Any] = [entry for entry in entries if not isinstance(entry, str)]
    for name in " ".join(entry for entry in entries if isinstance(entry, str)).split():
        found += [getattr(space, name, None) for space in spaces]
    found = [f.__get__ if hasattr(f, "__set__") else f for f in found]
    return [f for f in found if callable(f) and not isinstance(f, type)]


def rule(*functions: str | Func, several: bool = False) -> Callable[[Handler], Handler]:
    """Enter a rule, which is called as `rule(func, *args, **kwargs)`.

    Inside it, every tensor acts as the plain padded one. Arguments that its signature lacks are
    refused. So are ragged tensors other than the first, unless it takes `several`.
    """

    def register(handler: Handler) -> Handler:
        for function in named(*functions):
            HANDLERS[function] = handler
            ROW_HANDLERS.pop(function, None)  # a user's handler gets every call
        if several:
            TAKES_SEVERAL_TENSORS.add(handler)
        return handler

    return register


def row_rule(*functions: str | Func) -> Callable[[Handler], Handler]:
    """Enter a rule for real rows. It is called like any other, but may return None to pass."""

    def register(handler: Handler) -> Handler:
        ROW_HANDLERS.update(dict.fromkeys(named(*functions), handler))
        return handler

    return register


def call(handler: Func | None, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    if handler is None:
        raise UnsupportedOperation("has no handler, and could read the padding")
    if problem := mismatch(handler, len(args), tuple(kwargs)):
        raise UnsupportedOperation(f"has no handler for this call: {problem}")
    return handler(func, *args, **kwargs)


@lru_cache(maxsize=1024)
def mismatch(handler: Func, positional: int, names: tuple[str, ...]) -> str | None:
    """Why the rule's signature doesn't take that many arguments by position, and those by name."""
    try:
        inspect.signature(handler).bind("func", *range(positional), **dict.fromkeys(names))
    except TypeError as error:
        return str(error)
    return None


@lru_cache(maxsize=1024)
def name_of(func: Func) -> str:
    name = getattr(func, "__name__", repr(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITING = set(named("__setitem__", *(f"__i{name}__" for name in _OPERATORS)))


def is_in_place(func: Func, kwargs: dict[str, Any]) -> bool:
    name = name_of(func)
    return func in _WRITING or (name[-1] == "_" != name[0]) or bool(kwargs.get("inplace"))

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
TAKES_SEVERAL_TENSORS: set[Func] = (
    set()
)  # rules that look at all their tensors, and not only at the first
POSITIONWISE: set[Func] = set()  # rules that never read one position to compute another
READS_NO_VALUES: set[Func] = set()  # rules that read no values
RUNS_MODEL_CODE: set[Func] = set()  # rules that run the model's own code again

# Those of this forward pass, so that one counts even if the model catches it.
REFUSALS: ContextVar[list["UnsupportedOperation"]] = ContextVar("refusals")


class UnsupportedOperation(RuntimeError):
    """`masked` can't give each sample the result that it would give alone.

    The message names the module, the operation and a way past it. It is raised even if the model
    catches it on the way.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        REFUSALS.get([]).append(self)


def refusing(function: Func, /, *args: Any, **kwargs: Any) -> Any:
    """Call it, and raise a refusal that it caught, or that it wrapped in an error of its own."""
    refusals: list[UnsupportedOperation] = []
    token = REFUSALS.set(refusals)
    try:
        output = function(*args, **kwargs)
    except Exception as error:
        if isinstance(error, TypeError) and "Extent" in str(error):
            raise UnsupportedOperation(
                f"a size read from a padded dim is used as one number ({error})"
            ).with_traceback(error.__traceback__) from error
        if isinstance(error, UnsupportedOperation) or not refusals:
            raise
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
        HANDLERS.update(dict.fromkeys(named(*functions), handler))
        if several:
            TAKES_SEVERAL_TENSORS.add(handler)
        return handler

    return register


def call(handler: Func | None, func: Func, args: Any, kwargs: dict[str, Any]) -> Any:
    if handler is None:
        raise UnsupportedOperation("has no handler, and could read the padding")
    try:
        return handler(func, *args, **kwargs)
    except TypeError:
        try:
            inspect.signature(handler).bind(func, *args, **kwargs)
        except TypeError as error:
            raise UnsupportedOperation(f"has no handler for this call: {error}") from None
        raise


@lru_cache(maxsize=1024)
def name_of(func: Func) -> str:
    name = getattr(func, "__name__", repr(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_WRITING = set(named("__setitem__", *(f"__i{name}__" for name in _OPERATORS)))


def is_in_place(func: Func, kwargs: dict[str, Any]) -> bool:
    name = name_of(func)
    return func in _WRITING or (name[-1] == "_" != name[0]) or bool(kwargs.get("inplace"))

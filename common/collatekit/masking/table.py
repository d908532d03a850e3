"""The table from torch functions to their handlers, and the call through it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from .._core import torch_private
from .._core.torch_private import NoTorchDispatch, NoTorchFunction

Func = Callable[..., Any]
Handler = TypeVar("Handler", bound=Func)

HANDLERS: dict[Func, Func] = {}
POSITIONWISE: set[Func] = set()  # handlers that never read one position to compute another
UNGUARDED: set[Func] = set()  # handlers that run the model's own code again


class UnsupportedOperation(RuntimeError):
    """`masked` can't give each sample the result that it would give alone."""


def named(names: str) -> list[Func]:
    """Every form that torch has of each name: function, method and property."""
    functions = []
    for name in names.split():
        spaces = (torch, Tensor, F, torch.special, torch.linalg)
        found: list[Any] = [getattr(space, name, None) for space in spaces]
        found = [f.__get__ if hasattr(f, "__set__") else f for f in found]
        functions += [f for f in found if callable(f) and not isinstance(f, type)]
    return functions


def handles(*functions: str | Func) -> Callable[[Handler], Handler]:
    """Enter a handler for functions, or for names separated by spaces.

    It is called as `handler(func, *args, **kwargs)`, and inside it every tensor acts as a plain
    one. Arguments that its signature lacks are refused.
    """

    def register(handler: Handler) -> Handler:
        for entry in functions:
            HANDLERS.update(
                dict.fromkeys(named(entry) if isinstance(entry, str) else [entry], handler)
            )
        return handler

    return register


def name_of(func: Func) -> str:
    name = getattr(func, "__name__", repr(func))
    return func.__self__.__name__ if name in ("__get__", "__set__") else name  # type: ignore[attr-defined]


@contextmanager
def untracked() -> Iterator[None]:
    """Inside, a `Ragged` acts as the plain padded tensor that it is."""
    with NoTorchFunction(), NoTorchDispatch():
        yield


def dispatch(func: Func, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    handler = HANDLERS.get(func)
    try:
        if handler is None:
            raise UnsupportedOperation("has no handler, and could read the padding")
        if kwargs.get("out") is not None:
            raise UnsupportedOperation("is called with out=")
        if torch_private.in_autograd_function():
            _check_autograd_function(handler)
        if handler in UNGUARDED:
            return handler(func, *args, **kwargs)
        with NoTorchFunction(), NoTorchDispatch():  # untracked()
            return handler(func, *args, **kwargs)
    except UnsupportedOperation as error:
        raise UnsupportedOperation(f"{name_of(func)} {error}") from error.__cause__
    except TypeError:
        try:
            inspect.signature(handler).bind(func, *args, **kwargs)  # type: ignore[arg-type]
        except TypeError as error:
            raise UnsupportedOperation(
                f"{name_of(func)} has no handler for this call: {error}"
            ) from None
        raise


def _check_autograd_function(handler: Func) -> None:
    """A hand-written backward doesn't know of the padding, so its forward mustn't need to."""
    if torch.is_inference_mode_enabled():
        return
    if torch_private.has_saved_tensor_hooks():
        raise UnsupportedOperation(
            "runs in an autograd.Function under saved-tensor hooks, which lose the real sizes"
        )
    if handler in POSITIONWISE:
        return
    functions = [torch.autograd.Function]
    for function in functions:
        functions += function.__subclasses__()
    by_code = {getattr(function.forward, "__code__", None): function for function in functions}
    frame = inspect.currentframe()
    while frame and frame.f_code not in by_code:
        frame = frame.f_back
    if frame and (function := by_code[frame.f_code]) is not CheckpointFunction:
        raise UnsupportedOperation(f"runs in {function.__name__}, which has its own backward")

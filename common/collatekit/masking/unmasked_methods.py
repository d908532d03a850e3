"""Refuse a method of the wrapper that would run the model's layers on a batch without its mask.

A method such as `training_step(batch)` may take its batch apart and call `self(...)`, which runs
masked. But `encode(source, source_mask)`, whose names `masks=` doesn't know, goes straight to the
layers. Only running the method tells the two apart.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from .intercepting import intercepted
from .table import Func, UnsupportedOperation

_IS_WAITING: ContextVar[bool] = ContextVar("is_waiting_for_a_masked_call", default=False)


@contextmanager
def masked_call_first(model: nn.Module, refusal: UnsupportedOperation) -> Iterator[None]:
    """Inside, a layer with weights raises `refusal` if it runs before `note_masked_call`."""

    def check(name: str, forward: Func, /, *args: Any, **kwargs: Any) -> Any:
        if _IS_WAITING.get():
            raise refusal
        return forward(*args, **kwargs)

    layers = {name: module for name, module in model.named_modules() if _has_weights(module)}
    is_outermost = not _IS_WAITING.get()
    _IS_WAITING.set(True)
    try:
        with intercepted(layers, check):
            yield
    finally:
        if is_outermost:
            _IS_WAITING.set(False)


def note_masked_call() -> None:
    _IS_WAITING.set(False)


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None

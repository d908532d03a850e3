"""Refuse a method of the wrapper that would run the model's layers on a batch without its mask.

A method such as `training_step(batch)` may take its batch apart and call `self(...)`, which runs
masked. But `encode(source, source_mask)`, whose names `masks=` doesn't know, goes straight to the
layers. Only running the method tells the two apart.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .._core.nested import leaves
from .intercepting import intercepted
from .table import Func, UnsupportedOperation


@dataclass
class _MethodCall:
    """What a method has done so far."""

    has_called_the_wrapper: bool = False
    padded: list[Tensor] = field(default_factory=list)  # the batches that it gave to the wrapper


_CURRENT: ContextVar[_MethodCall | None] = ContextVar("method_call", default=None)


@contextmanager
def layers_guarded(model: nn.Module, refusal: UnsupportedOperation) -> Iterator[None]:
    """Inside, a layer with weights is refused until the wrapper has been called.

    After that it may work on the wrapper's outputs, but not on the padded inputs.
    """
    so_far = _CURRENT.get() or _MethodCall()

    def check(name: str, forward: Func, /, *args: Any, **kwargs: Any) -> Any:
        gets_padding = any(x is batch for x in leaves((args, kwargs)) for batch in so_far.padded)
        if gets_padding or not so_far.has_called_the_wrapper:
            raise refusal
        return forward(*args, **kwargs)

    layers = {name: module for name, module in model.named_modules() if _has_weights(module)}
    token = _CURRENT.set(so_far)
    try:
        with intercepted(layers, check):
            yield
    finally:
        _CURRENT.reset(token)


def note_masked_call(*padded: Tensor) -> None:
    if so_far := _CURRENT.get():
        so_far.has_called_the_wrapper = True
        so_far.padded += padded


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None

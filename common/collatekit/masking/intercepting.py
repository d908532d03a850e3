"""Step in between a module and its `forward`, for one thread and for as long as a call lasts."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import nn

from .table import Func

_STAND_INS: ContextVar[Mapping[nn.Module, Func]] = ContextVar("stand_ins")
_LOCK = threading.Lock()


class _Forward:
    """A module's `forward` while any thread intercepts it. The other threads pass through."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.users = module, 0
        self.own = vars(module).get("forward")  # some libraries set one on the instance
        self.__wrapped__ = module.forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if stand_in := _STAND_INS.get({}).get(self.module):
            return stand_in(self.__wrapped__, *args, **kwargs)
        return self.__wrapped__(*args, **kwargs)


@contextmanager
def intercepted(modules: Mapping[str, nn.Module], call: Func) -> Iterator[None]:
    """Inside, each module's forward is `call(name, forward, *args, **kwargs)`."""
    stand_ins = {module: partial(call, name) for name, module in modules.items()}
    with ExitStack() as stack:
        for module in stand_ins:
            stack.enter_context(_replaced_forward(module))
        stack.callback(_STAND_INS.reset, _STAND_INS.set(stand_ins))
        yield


@contextmanager
def _replaced_forward(module: nn.Module) -> Iterator[None]:
    with _LOCK:
        if not isinstance(forward := vars(module).get("forward"), _Forward):
            forward = vars(module)["forward"] = _Forward(module)
        forward.users += 1
    try:
        yield
    finally:
        with _LOCK:
            forward.users -= 1
            if forward.users == 0 and forward.own is None:
                del vars(module)["forward"]
            elif forward.users == 0:
                vars(module)["forward"] = forward.own

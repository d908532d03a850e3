"""Step in between a module and its `forward`, for one thread and for as long as a call lasts.

A forward hook can change a module's input or output, but `alone=` has to call its `forward` several
times. So `forward` itself is replaced:

    >>> import torch
    >>> def twice(name, forward, x):
    ...     return forward(forward(x))
    >>> pad = nn.ZeroPad1d(1)
    >>> with intercepted({"pad": pad}, twice):
    ...     pad(torch.ones(1, 1))
    tensor([[0., 0., 1., 0., 0.]])
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import nn

from .table import Func

# Threads share the modules, but each has its own interceptors.
_INTERCEPTORS: ContextVar[Mapping[nn.Module, Func]] = ContextVar("interceptors")
_LOCK = threading.Lock()


@contextmanager
def intercepted(modules: Mapping[str, nn.Module], call: Func) -> Iterator[None]:
    """Inside, each module's forward is `call(name, forward, *args, **kwargs)`."""
    interceptors = {module: partial(call, name) for name, module in modules.items()}
    with ExitStack() as stack:
        for module in interceptors:
            stack.enter_context(_replaced_forward(module))
        token = _INTERCEPTORS.set(interceptors)
        stack.callback(_INTERCEPTORS.reset, token)
        yield


class _InterceptedForward:
    """A module's `forward` while any thread intercepts it. The other threads pass through."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.users = 0  # the `intercepted` blocks that are open
        self.instance_forward = vars(module).get("forward")  # some libraries set one
        self.__wrapped__ = module.forward  # `inspect.signature` follows this name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        interceptor = _INTERCEPTORS.get({}).get(self.module)
        if interceptor is None:
            return self.__wrapped__(*args, **kwargs)
        return interceptor(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        if self.instance_forward is None:
            del vars(self.module)["forward"]
        else:
            vars(self.module)["forward"] = self.instance_forward


@contextmanager
def _replaced_forward(module: nn.Module) -> Iterator[None]:
    """The first user replaces `forward`, and the last one puts it back."""
    with _LOCK:
        forward = vars(module).get("forward")
        if not isinstance(forward, _InterceptedForward):
            forward = _InterceptedForward(module)
            vars(module)["forward"] = forward
        forward.users += 1
    try:
        yield
    finally:
        with _LOCK:
            forward.users -= 1
            if forward.users == 0:
                forward.remove()

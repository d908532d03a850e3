"""Notice what a model does that a graph of its torch calls would leave out."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._core.nested import leaves
from .. import torch_private
from ..attributes import AttributeSnapshot
from ..dispatch import untracked
from ..extent import find, substitute
from ..symbolic_sizes import Untraceable
from ..table import Call, Func, name_of, named

_BYPASS_THE_TRACER = set(named("tolist numpy __array__ __dlpack__ register_hook retain_grad"))
_BYPASS_THE_TRACER.add(Tensor.data.__set__)  # type: ignore[attr-defined]


@contextmanager
def watched(model: nn.Module, call: Call) -> Iterator[None]:
    """For a forward pass under the tracer."""

    def facts() -> dict[str, Any]:
        with untracked():
            held = AttributeSnapshot(model)
        return {
            "it changes an attribute of a module": (held.settings, list(map(id, held.tensors))),
            "it changes an argument": list(map(id, leaves(call))),
            "it draws from Python's or NumPy's random numbers": pickle.dumps(
                (random.getstate(), np.random.get_state())
            ),
        }

    before = facts()
    with _WatchFunctions(), _WatchKernels():
        yield
    for reason, fact in facts().items():
        if fact != before[reason]:
            raise Untraceable(reason)


class _WatchFunctions(TorchFunctionMode):
    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _BYPASS_THE_TRACER:
            raise Untraceable(f"it uses a tensor's .{name_of(func)}")
        return func(*args, **(kwargs or {}))


class _WatchKernels(torch_private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.gradients = torch.is_grad_enabled()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _depends_on_values(func, args):
            raise Untraceable(f"reads a tensor's values, in {func}")
        if torch_private.in_backward_pass():
            raise Untraceable("is part of a backward pass")
        if self.gradients and torch_private.in_autograd_function():
            raise Untraceable("runs in an autograd.Function or a checkpoint")
        if self.gradients and torch_private.has_saved_tensor_hooks():
            raise Untraceable("runs in a checkpoint, or under saved-tensor hooks")
        with torch_private.NoTorchFunction():
            if self.gradients and not torch.is_grad_enabled():  # a graph has no no_grad blocks
                args, kwargs = substitute((args, kwargs), Tensor, Tensor.detach)
            return func(*args, **(kwargs or {}))


def _depends_on_values(func: Any, args: Any) -> bool:
    """Whether it gives a Python number, or a shape that the inputs' shapes don't decide."""
    if func is torch.ops.aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in find(args[1], Tensor))
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})

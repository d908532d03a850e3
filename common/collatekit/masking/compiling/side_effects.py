"""Stop the trace of a model that does something which a graph of its torch calls would leave out.

Each of these lines would run once, in the trace, and its result would serve for all later batches:

    self.steps += 1
    x = x * random.random()
    x = x / x.max().item()

They raise `Untraceable`, and the model then runs uncompiled.
"""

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

_UNSEEN_BY_THE_TRACER = {
    *named("tolist numpy __array__ __dlpack__ register_hook retain_grad"),
    Tensor.data.__set__,  # type: ignore[attr-defined]
}
_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@contextmanager
def refusing_side_effects(model: nn.Module, call: Call) -> Iterator[None]:
    """Put this around a forward pass that is traced."""
    before = _python_state(model, call)
    with _CheckFunctions(), _CheckKernels():
        yield
    after = _python_state(model, call)
    for reason in before:
        if after[reason] != before[reason]:
            raise Untraceable(reason)


def _python_state(model: nn.Module, call: Call) -> dict[str, object]:
    """What has to stay the same, each under the reason to give if it doesn't."""
    with untracked():
        snapshot = AttributeSnapshot(model)
    tensor_ids = [id(x) for x in snapshot.tensors]
    random_states = pickle.dumps((random.getstate(), np.random.get_state()))  # so that == works
    return {
        "it changes an attribute of a module": (snapshot.settings, tensor_ids),
        "it changes an argument": [id(x) for x in leaves(call)],
        "it draws from Python's or NumPy's random numbers": random_states,
    }


class _CheckFunctions(TorchFunctionMode):
    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _UNSEEN_BY_THE_TRACER:
            raise Untraceable(f"it uses a tensor's .{name_of(func)}")
        return func(*args, **(kwargs or {}))


class _CheckKernels(torch_private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.needs_gradients = torch.is_grad_enabled()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_data_dependent(func, args):
            raise Untraceable(f"reads a tensor's values, in {func}")
        if torch_private.in_backward_pass():
            raise Untraceable("is part of a backward pass")
        if self.needs_gradients and torch_private.in_autograd_function():
            raise Untraceable("runs in an autograd.Function or a checkpoint")
        if self.needs_gradients and torch_private.has_saved_tensor_hooks():
            raise Untraceable("runs in a checkpoint, or under saved-tensor hooks")
        with torch_private.NoTorchFunction():
            if self.needs_gradients and not torch.is_grad_enabled():
                # A graph has no `no_grad` blocks, so a detach has to stop the gradient.
                args, kwargs = substitute((args, kwargs), Tensor, Tensor.detach)
            return func(*args, **(kwargs or {}))


def _is_data_dependent(kernel: Any, args: tuple[Any, ...]) -> bool:
    """Whether it gives a Python number, or a shape that the inputs' shapes don't decide."""
    if kernel is torch.ops.aten.index.Tensor:  # it always has the tag, but only a mask earns it
        indices = find(args[1], Tensor)
        return any(index.dtype in (torch.bool, torch.uint8) for index in indices)
    return not _DATA_DEPENDENT_TAGS.isdisjoint(kernel.tags)

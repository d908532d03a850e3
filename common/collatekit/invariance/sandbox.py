"""Put a model in a state fit for comparing, and put it back exactly as it was."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from .._core.torch_private import buffer_table

_DROPOUTS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, torch.dropout}


class _NoDropout(TorchFunctionMode):
    """For dropout that ignores `eval()`, as a bare `F.dropout(x)` does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            return args[0] if args else kwargs["input"]
        if func is F.scaled_dot_product_attention and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        return func(*args, **kwargs)


def is_batch_norm(module: nn.Module) -> bool:
    return any("BatchNorm" in cls.__name__ for cls in type(module).__mro__)


@contextmanager
def sandbox(model: nn.Module, double: bool) -> Iterator[None]:
    """Evaluation mode, gradients for every parameter, and float64 if `double`.

    The model works on copies of its tensors, since a forward pass may write to them.
    """
    tensors = [*model.parameters(), *model.buffers()]
    saved = [(x, x.data, x.requires_grad, x.grad if x.is_leaf else None) for x in tensors]
    attributes = [
        (module, dict(vars(module)), dict(buffer_table(module))) for module in model.modules()
    ]
    was_training, default_dtype = model.training, torch.get_default_dtype()
    devices = {x.device.index for x in tensors if x.is_cuda}
    try:
        for x in tensors:
            x.grad = None
            wide = double and x.is_floating_point()
            x.data = x.data.to(torch.float64 if wide else x.dtype, copy=True)
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point() or parameter.is_complex())
        if double:
            torch.set_default_dtype(torch.float64)
        model.eval()
        with torch.random.fork_rng(devices), torch.enable_grad(), _NoDropout():
            yield
    finally:
        torch.set_default_dtype(default_dtype)
        model.train(was_training)
        for x, data, requires_grad, grad in saved:
            x.grad, x.data = None, data
            x.grad = grad
            if x.is_leaf:
                x.requires_grad_(requires_grad)
        for module, own, buffers in attributes:
            vars(module).clear()
            vars(module).update(own)
            buffer_table(module).clear()
            buffer_table(module).update(buffers)

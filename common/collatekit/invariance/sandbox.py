"""Put a model in a state fit for comparing, and put it back exactly as it was."""

import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._core.restoring import evaluating, keeping_attributes, keeping_random_state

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
    has_statistics = getattr(module, "running_mean", None) is not None
    return has_statistics or any("BatchNorm" in cls.__name__ for cls in type(module).__mro__)


def set_training(modules: list[nn.Module]) -> None:
    """Training mode, but for the layers that are random in it, or that mix samples by design."""
    for module in modules:
        is_random = isinstance(module, nn.RNNBase | nn.MultiheadAttention | nn.RReLU)
        named_so = re.search("Drop|Stochastic", type(module).__name__)
        module.training = not (is_random or named_so or is_batch_norm(module))


@contextmanager
def _exact_kernels() -> Iterator[None]:
    """cuDNN's RNNs have no backward pass in evaluation mode, and TF32 rounds as float16 does."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    with ExitStack() as stack:
        stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
        cudnn.enabled = False
        if matmul.fp32_precision == "tf32":
            # torch has two ways to ask for it, and raises an error if they are mixed.
            try:
                before = torch.get_float32_matmul_precision()
            except RuntimeError:
                stack.callback(setattr, matmul, "fp32_precision", "tf32")
                matmul.fp32_precision = "ieee"
            else:
                stack.callback(torch.set_float32_matmul_precision, before)
                torch.set_float32_matmul_precision("highest")
        yield


def _wake(parameter: Tensor, generator: torch.Generator) -> None:
    """A branch that starts at zero hides its leak until training has begun."""
    if parameter.numel() and torch.linalg.vector_norm(parameter.data, math.inf) < 1e-3:
        noise = torch.rand(parameter.shape, generator=generator, dtype=torch.float32)
        is_matrix = parameter.dim() > 1
        noise = (noise - 0.5) / math.sqrt(parameter[0].numel()) if is_matrix else (1 + noise) / 10
        parameter.data += noise.to(parameter.data)


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def sandbox(model: nn.Module, double: bool) -> Iterator[None]:
    """Evaluation mode, no parameter frozen or all zero, and float64 if `double`.

    The model works on copies of its tensors, since a forward pass may write to them.
    """
    tensors = [*model.parameters(), *model.buffers()]
    saved = [(x, x.data, x.requires_grad, x.grad if x.is_leaf else None) for x in tensors]
    dtype = torch.float64 if double else torch.get_default_dtype()
    try:
        for x in tensors:
            x.grad = None
            wide = double and x.is_floating_point()
            x.data = x.data.to(torch.float64 if wide else x.dtype, copy=True)
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            if parameter.requires_grad:
                _wake(parameter, generator)
            parameter.requires_grad_(parameter.is_floating_point() or parameter.is_complex())
        with (
            keeping_attributes(model),
            keeping_random_state(tensors),
            evaluating(model),
            _exact_kernels(),
            torch.enable_grad(),
            default_dtype(dtype),
            _NoDropout(),
        ):
            yield
    finally:
        for x, data, requires_grad, grad in saved:
            x.grad, x.data = None, data
            x.grad = grad
            if x.is_leaf:
                x.requires_grad_(requires_grad)

"""Put a model in a state fit for comparing, and put it back exactly as it was."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

from .._core.restoring import evaluating, keeping_attributes, keeping_random_state
from ..inference.calling import uncompiled
from ..leaks.precision import wake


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


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def sandbox(model: nn.Module, in_float64: bool) -> Iterator[None]:
    """Evaluation mode, no parameter frozen or all zero, and float64 if asked for.

    The model works on copies of its tensors, since a forward pass may write to them.
    """
    tensors = [*model.parameters(), *model.buffers()]
    saved = [(x, x.data, x.requires_grad, x.grad if x.is_leaf else None) for x in tensors]
    try:
        for x in tensors:
            x.grad = None
            widens = in_float64 and x.is_floating_point()
            x.data = x.data.to(torch.float64 if widens else x.dtype, copy=True)
        wake(model.parameters())
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point() or parameter.is_complex())
        with (
            keeping_attributes(model),
            keeping_random_state(tensors),
            evaluating(model),
            _exact_kernels(),
            uncompiled(model),
            torch.enable_grad(),
        ):
            yield
    finally:
        for x, data, requires_grad, grad in saved:
            x.grad, x.data = None, data
            x.grad = grad
            if x.is_leaf:
                x.requires_grad_(requires_grad)

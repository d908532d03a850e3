"""Move what was worked out on the host to a device, without waiting where that is safe."""

from typing import Any

import torch
from torch import Tensor

# CUDA keeps the source of a non-blocking copy alive. MPS may read it after it has been freed, and
# a non-blocking copy to the CPU can be read before it has arrived.
NON_BLOCKING_DEVICES = ("cuda",)


def allows_non_blocking(device: Any) -> bool:
    return device is not None and torch.device(device).type in NON_BLOCKING_DEVICES


def send(tensor: Tensor, device: Any, dtype: torch.dtype | None = None) -> Tensor:
    tensor = tensor if dtype is None else tensor.to(dtype)  # first, as MPS has no float64
    if tensor.is_cpu and torch.device(device).type == "cuda" and _can_pin(tensor):
        tensor = tensor.contiguous().pin_memory()  # or the driver may still wait
    return tensor.to(device, non_blocking=tensor.is_cpu and allows_non_blocking(device))


def _can_pin(tensor: Tensor) -> bool:
    """Not under a compiler or with fake tensors, which have no memory."""
    is_real = not torch.compiler.is_compiling() and type(tensor) is Tensor
    return is_real and torch.cuda.is_available()

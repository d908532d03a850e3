"""Move what was worked out on the host to a device, without waiting for that device."""

from typing import Any

import torch
from torch import Tensor


def send(tensor: Tensor, device: Any, dtype: torch.dtype | None = None) -> Tensor:
    tensor = tensor if dtype is None else tensor.to(dtype)  # first, as MPS has no float64
    if tensor.is_cpu and torch.device(device).type == "cuda" and not torch.compiler.is_compiling():
        tensor = tensor.contiguous().pin_memory()  # or the driver may still wait
    return tensor.to(device, non_blocking=tensor.is_cpu)

"""Tell whether two results differ by more than rounding."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._core.nested import children, leaves
from .._core.pooling import widened

# Relative to a result's largest value. Kernels sum in another order for another shape.
_ROUNDING = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FINEST = 1e-5  # for float64, since many models take a softmax in float32 regardless
_TF32 = 5e-3  # on CUDA, float32 convolutions round their inputs as float16 does


def rounding_of(model: nn.Module, device: torch.device) -> float:
    """How far rounding alone may move this model's results."""
    dtypes = {p.dtype for p in model.parameters()} or {torch.get_default_dtype()}
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    rounding = max(_ROUNDING.get(dtype, _FINEST) for dtype in dtypes)
    if device.type == "cuda" and torch.float32 in dtypes:
        return max(rounding, _TF32)
    return rounding


def typical_size(results: Any) -> float:
    """The size of the usual number in `results`. One that lands near 0 is rounded no finer."""
    sizes = [0.0]
    for leaf in leaves(results):
        values = as_numbers(leaf)
        if values is not None and values.numel() and not is_discrete(values):
            few = values.flatten()[:: 1 + values.numel() // 1000]
            sizes.append(widened(few).abs().nan_to_num(0, 0).median().item())
    return max(sizes)


def has_floats(result: Any) -> bool:
    found = map(as_numbers, leaves(result))
    return any(values is not None and not is_discrete(values) for values in found)


def agree(actual: Any, expected: Any, rounding: float, floor: float = 0.0) -> bool:
    """Whether they differ by at most `rounding` times their size, or times `floor` if larger.

    With a `rounding` of 0, they must be equal to the last bit.
    """
    ours, theirs = as_numbers(actual), as_numbers(expected)
    if ours is not None and theirs is not None:
        return _numbers_agree(ours, theirs, rounding, floor)
    if type(actual) is not type(expected):
        return False
    parts, own = _parts(actual), _parts(expected)
    if parts is None or own is None:
        return bool(np.all(actual == expected))
    return parts.keys() == own.keys() and all(agree(parts[k], own[k], rounding, floor) for k in own)


def _numbers_agree(actual: Tensor, expected: Tensor, rounding: float, floor: float) -> bool:
    if actual.shape != expected.shape:
        return False
    if is_discrete(actual) and is_discrete(expected):
        return bool((actual == expected).all())
    if rounding:
        rounding = max(rounding, _ROUNDING.get(actual.dtype, 0))
    actual, expected = widened(actual), widened(expected)
    # Equal values don't set the scale, or a -1e9 that masks a score would hide everything else.
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not differs.any():
        return True
    gap = (actual - expected).abs().where(differs, 0).max()
    size = expected.abs().where(differs, 0).max()
    return bool(gap.isfinite() and gap <= rounding * max(size.item(), floor))


def as_numbers(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value.to_dense()
    is_array = isinstance(value, numbers.Number) or hasattr(value, "__array__")
    if is_array and np.asarray(value).dtype.kind in "biufc":
        return torch.from_numpy(np.array(value))
    return None


def is_discrete(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex())


def _parts(value: Any) -> Mapping[Any, Any] | None:
    """Its children, or the attributes of any other object."""
    parts = children(value)
    if parts is not None or isinstance(value, type) or hasattr(value, "__array__"):
        return parts
    return getattr(value, "__dict__", None) or None

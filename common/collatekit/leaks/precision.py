"""Compute in float64 whatever the code asks for, so that rounding can't pass for a leak."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WIDER: dict[Any, Any] = {
    torch.float16: torch.float64,
    torch.bfloat16: torch.float64,
    torch.float32: torch.float64,
    torch.complex64: torch.complex128,
}
_WIDER_TYPES: dict[Any, Any] = {torch.FloatTensor: torch.DoubleTensor}
_CASTS = {Tensor.float, Tensor.half, Tensor.bfloat16}
_TRUNCATIONS = {Tensor.int, Tensor.long, Tensor.floor, Tensor.ceil, torch.floor, torch.ceil}
_NEARLY_ZERO = 1e-3
_MASKING = __name__.rsplit(".", 2)[0] + ".masking"  # the folder may be a copy, under another name


def tensors_among(values: Any) -> list[Tensor]:
    """In a torch call's arguments or results, which hold tensors only in lists and tuples."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, list | tuple):
        return [x for value in values for x in tensors_among(value)]
    return []


class Float64(TorchFunctionMode):
    """It widens each tensor that it meets in place. `restore` undoes that."""

    def __init__(self) -> None:
        super().__init__()
        self.is_on = True
        self.has_fallen_back = False
        self._originals: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self.is_on or getattr(func, "__name__", "") == "__set__":
            return func(*args, **kwargs)
        self._widen(tensors_among([args, *kwargs.values()]))
        if func in _CASTS:
            func = Tensor.double
        elif func in _TRUNCATIONS and args and _is_wide(args[0]):
            args = [_with_float32_rounding(args[0]), *args[1:]]
        args = [_wider(value) for value in args]
        kwargs = {name: _wider(value) for name, value in kwargs.items()}
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            if _writes_in_place(func, kwargs) or not any(map(_is_wide, args)):
                raise
        result = _in_float32(func, args, kwargs)  # some kernels have no float64
        self.has_fallen_back = True
        return result

    def restore(self) -> None:
        for x, data in self._originals:
            if not is_ragged(x):
                x.grad, x.data = None, data

    def _widen(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            # In place, so that a write to it still reaches everyone who holds it.
            if x.dtype in _WIDER and not torch.nn.parameter.is_lazy(x) and not is_ragged(x):
                self._originals.append((x, x.data))
                x.data = x.data.to(_WIDER[x.dtype])


def wake(parameters: Iterable[Tensor]) -> None:
    """Give small values to those that are zero. Such a branch hides its leak until it trains."""
    generator = np.random.default_rng(0)
    for parameter in parameters:
        if not parameter.requires_grad or torch.nn.parameter.is_lazy(parameter):
            continue
        if parameter.numel() and torch.linalg.vector_norm(parameter.data, math.inf) < _NEARLY_ZERO:
            if parameter.dim() > 1:
                bound = 0.5 / math.sqrt(parameter[0].numel())
                noise = generator.uniform(-bound, bound, parameter.shape)
            else:  # a gate, or a bias, which mustn't drown the values that it is added to
                noise = generator.uniform(0.01, 0.02, parameter.shape)
            parameter.data += torch.as_tensor(noise).to(parameter.data)


def is_ragged(value: Any) -> bool:
    """Whether it is a tensor inside `masked`. It refuses `.data`, so it gets a wider copy."""
    return isinstance(value, Tensor) and type(value).__module__.startswith(_MASKING)


def _is_wide(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float64


def _with_float32_rounding(x: Tensor) -> Tensor:
    """A length that was stored as 29 / 48 in float32 must come back as 29, and not as 28.999."""
    is_small = x.abs() < 2**24  # float32 holds each whole number up to there
    return torch.where(is_small, x.float().double(), x)


def _writes_in_place(func: Any, kwargs: dict[str, Any]) -> bool:
    return getattr(func, "__name__", "").endswith("_") or "out" in kwargs


def _in_float32(func: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    def narrow(value: Any) -> Any:
        return value.float() if _is_wide(value) else value

    result = func(*map(narrow, args), **{name: narrow(value) for name, value in kwargs.items()})
    if isinstance(result, Tensor) and result.dtype == torch.float32:
        return result.double()
    return result


def _wider(value: Any) -> Any:
    if is_ragged(value) and value.dtype in _WIDER:
        return value.to(_WIDER[value.dtype])
    if isinstance(value, list | tuple) and any(map(is_ragged, value)):
        return type(value)([_wider(part) for part in value])
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    if isinstance(value, type):
        return _WIDER_TYPES.get(value, value)
    return value

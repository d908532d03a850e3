"""The old constructors, such as `torch.BoolTensor(x.size())` and `torch.FloatTensor(B, L)`.

They never ask `__torch_function__`, so no rule can be entered for them. But they end in a kernel
that `EscapeGuard` sees, and the sizes have two ways to get there:

- Given one by one, they arrive at `aten.empty` as symbolic ints, each around a `SizeNode`.
- A `Shape` is no real `torch.Size`, so torch takes it for data, and first asks whether it is a
  DLPack array. It poses as one, and arrives at the kernel that converts it to the dtype.
"""

from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..dispatch import KERNEL_RULES, RouteSizes, dispatch
from ..extent import Shape, SizeNode
from ..torch_private import has_function_mode

aten = torch.ops.aten

# No constructor has this dtype, so torch always has to convert it.
_STAND_IN = np.zeros(1, dtype=np.uint16)
_POSING_SHAPE: ContextVar[Shape | None] = ContextVar("posing_shape", default=None)


def _pose_as_array(shape: Shape, name: str) -> Any:
    """`Shape.__getattr__`. In `torch.tensor(x.shape)` the shape is data, and the mode is off."""
    if name not in ("__dlpack__", "__dlpack_device__") or not has_function_mode(RouteSizes):
        raise AttributeError(name)
    _POSING_SHAPE.set(shape)
    return getattr(_STAND_IN, name)


def _from_shape(func: Any, source: Tensor, *args: Any, **kwargs: Any) -> Any:
    shape = _POSING_SHAPE.get()
    if shape is None or type(source) is not Tensor or source.dtype != torch.uint16:
        return NotImplemented
    _POSING_SHAPE.set(None)
    like = func(source, *args, **kwargs)
    return dispatch(Tensor.new_empty, (like, shape), {})


def _from_sizes(func: Any, sizes: list[Any], **options: Any) -> Any:
    nodes = [getattr(size, "node", None) for size in sizes]
    if SizeNode not in map(type, nodes):
        return NotImplemented
    own = [node.extent if node else size for node, size in zip(nodes, sizes, strict=True)]
    return dispatch(Tensor.new_empty, (func([0], **options), own), {})


Shape.__getattr__ = _pose_as_array  # type: ignore[attr-defined]
KERNEL_RULES[aten.empty.memory_format] = _from_sizes
KERNEL_RULES[aten._to_copy.default] = _from_shape
KERNEL_RULES[aten.to.device] = _from_shape  # inference mode leaves it whole

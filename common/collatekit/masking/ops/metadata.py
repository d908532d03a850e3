"""Questions about a tensor. Those about its size are answered per sample."""

from typing import Any

import torch
from torch import Tensor

from ..extent import substitute
from ..ragged import Ragged, shape_of
from ..table import POSITIONWISE, UNGUARDED, Func, handles, untracked


@handles(
    "dtype device layout ndim dim ndimension __len__ is_floating_point is_complex is_contiguous "
    "is_cpu is_cuda is_mps is_xpu is_meta is_nested is_sparse is_quantized get_device element_size "
    "requires_grad requires_grad_ grad grad_fn is_leaf retain_grad retains_grad register_hook",
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
)
def same_for_every_sample(func: Func, *args: Any, **kwargs: Any) -> Any:
    return func(*args, **kwargs)


@handles("shape size")
def size(func: Func, input: Tensor, dim: int | None = None) -> Any:
    return shape_of(input) if dim is None else shape_of(input)[dim]


@handles("__repr__ __format__")
def text(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> str:
    return f"Ragged({input.dtype}, {list(shape_of(input))})"


@handles(torch.autograd.backward)
def backward(func: Func, *args: Any, **kwargs: Any) -> None:
    """Reentrant checkpointing calls this. Checkpoints nested in it must still be tracked."""
    with untracked(), torch.enable_grad():
        args, kwargs = substitute((args, kwargs), Ragged, lambda x: x.view_as(x))
    func(*args, **kwargs)


POSITIONWISE.update([same_for_every_sample, size, text])
UNGUARDED.add(backward)

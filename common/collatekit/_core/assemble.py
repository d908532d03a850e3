"""Write checked tensors into one batch tensor, with as few copies as possible."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from .torch_private import new_shared_storage

_SHARE_FROM_BYTES = 2**16  # below this, the copy into shared memory costs less than the detour
SCATTER_UP_TO = 2048  # elements per sample; above this, a copy per sample is faster
_NUMPY_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
}


def _shared(shape: Sequence[int], parts: Sequence[Tensor]) -> Tensor | None:
    """In a worker, an output that lies in shared memory already, so sending it copies nothing."""
    if get_worker_info() is None:
        return None
    like = parts[0]
    size = math.prod(shape) * like.element_size()
    if size < _SHARE_FROM_BYTES or not like.is_cpu or like.is_sparse:
        return None
    if any(part.requires_grad for part in parts):
        return None
    storage = new_shared_storage(size)
    if storage is None:
        return None
    return torch.empty(0, dtype=like.dtype).set_(storage).view(shape)


def _suits_numpy(tensor: Tensor) -> bool:
    plain = type(tensor) is Tensor and not (tensor.requires_grad or tensor.is_neg())
    return plain and tensor.is_cpu and tensor.dtype in _NUMPY_DTYPES


def stack(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors, out=_shared((len(tensors), *tensors[0].shape), tensors))


def concatenate(tensors: list[Tensor], dim: int, total: int) -> Tensor:
    shape = list(tensors[0].shape)
    shape[dim] = total
    return torch.cat(tensors, dim, out=_shared(shape, tensors))


def pad_by_copy(tensors: list[Tensor], shape: Sequence[int], value: complex, side: str) -> Tensor:
    """The plain way: a batch of `shape` that is all `value`, and one copy per sample."""
    out = _shared(shape, tensors)
    out = tensors[0].new_empty(shape) if out is None else out
    out.fill_(value)
    for row, tensor in enumerate(tensors):
        corner = [
            slice(size) if side == "right" else slice(full - size, full)
            for size, full in zip(tensor.shape, shape[1:], strict=True)
        ]
        out[(row, *corner)] = tensor
    return out


def suits_scatter(tensors: list[Tensor]) -> bool:
    return sum(map(Tensor.numel, tensors)) <= SCATTER_UP_TO * len(tensors)


def pad_by_scatter(
    joined: Tensor, lengths: np.ndarray, shape: Sequence[int], value: complex, side: str
) -> Tensor:
    """The fast way for short sequences: one masked assignment of the samples joined on dim 0."""
    if len(lengths) == 0:
        return joined.new_empty(shape)
    if not _suits_numpy(joined):
        return pad_by_copy(list(joined.split(lengths.tolist())), shape, value, side)
    shared, numbers = _shared(shape, [joined]), joined.numpy()
    out = np.empty(shape, numbers.dtype) if shared is None else shared.numpy()
    out.fill(value)
    out[length_mask(lengths, shape[1], side)] = numbers
    return torch.from_numpy(out).clone() if shared is None else shared


def length_mask(lengths: np.ndarray, width: int, side: str) -> np.ndarray:
    """[B, width], True on real positions."""
    steps = np.arange(width)
    return (steps if side == "right" else steps[::-1]) < lengths[:, None]

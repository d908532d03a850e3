"""Write checked tensors into one batch tensor, with as few copies as possible."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from . import memory

_SHARE_FROM_BYTES = 2**16  # below this, the copy into shared memory costs less than the detour
SCATTER_UP_TO = 2048  # elements per sample; above this, a copy per sample is faster
_THREADS_FROM = 2**17  # elements per padded sample, from which torch's threads pay
_TABLE_UP_TO = 256  # positions; all the tables up to there take 6 MB per side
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
    storage = torch.UntypedStorage._new_shared(size)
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
    """A batch of `shape`. NumPy fills each row just before its copy, while it is in the cache."""
    out = _shared(shape, tensors)
    is_zero = value == 0 and math.copysign(1, value.real) == 1
    fill = out is None or not is_zero  # new shared memory is all zero bytes already
    plain = all(map(_suits_numpy, tensors))
    if out is None:
        out = memory.empty(shape, tensors[0]) if plain else tensors[0].new_empty(shape)
    # NumPy is faster on one thread, as in a worker. Torch is for gradients and other devices too.
    threaded = torch.get_num_threads() > 1 and math.prod(shape[1:]) >= _THREADS_FROM
    in_numpy = plain and not threaded
    if fill and not in_numpy:
        out.fill_(value)
    target: Any = out.numpy() if in_numpy else out
    for row, tensor in enumerate(tensors):
        corner = [
            slice(size) if side == "right" else slice(full - size, full)
            for size, full in zip(tensor.shape, shape[1:], strict=True)
        ]
        if fill and in_numpy and is_zero:
            target[row].reshape(-1).view(np.uint8).fill(0)  # as bytes, it is a memset
        elif fill and in_numpy:
            target[row] = value
        target[(row, *corner)] = tensor.numpy() if in_numpy else tensor
    return out


def suits_scatter(tensors: list[Tensor]) -> bool:
    return sum(map(Tensor.numel, tensors)) <= SCATTER_UP_TO * len(tensors)


def pad_by_scatter(
    joined: Tensor, lengths: np.ndarray, shape: Sequence[int], value: complex, side: str
) -> Tensor:
    """The fast way for short sequences: one masked assignment of the samples joined on dim 0."""
    if not _suits_numpy(joined):
        return pad_by_copy(list(joined.split(lengths.tolist())), shape, value, side)
    shared, numbers = _shared(shape, [joined]), joined.numpy()
    out = np.empty(shape, numbers.dtype) if shared is None else shared.numpy()
    out.fill(value)
    out[length_mask(lengths, shape[1], side)] = numbers
    return torch.from_numpy(out) if shared is None else shared


def length_mask(lengths: np.ndarray, width: int, side: str) -> np.ndarray:
    """[B, width], True on real positions."""
    if width <= _TABLE_UP_TO:
        return _every_mask(width, side).take(lengths, axis=0)
    return _compare(lengths, width, side)


@lru_cache(maxsize=2 * _TABLE_UP_TO)
def _every_mask(width: int, side: str) -> np.ndarray:
    """Copying rows from this table is several times faster than comparing."""
    return _compare(np.arange(width + 1), width, side)


def _compare(lengths: np.ndarray, width: int, side: str) -> np.ndarray:
    steps = np.arange(width)
    return (steps if side == "right" else steps[::-1]) < lengths[:, None]

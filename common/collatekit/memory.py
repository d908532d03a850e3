"""Memory for large batches. Faulting in new pages takes several times as long as filling them."""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

REUSE_FROM_BYTES = 2**22
REUSE_UP_TO_BYTES = 2**28  # per block, since spare ones stay allocated
_ALIGNMENT = 64  # bytes, as torch has it

# A loop holds two batches at a time: the last one, and the one being made.
_spare: deque[np.ndarray] = deque(maxlen=2)


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """`like.new_empty(shape)`, for a tensor that NumPy can view."""
    size = math.prod(shape) * like.element_size()
    if size < REUSE_FROM_BYTES:
        return like.new_empty(shape)
    block = _block(size + _ALIGNMENT)
    start = -block.ctypes.data % _ALIGNMENT
    array = block[start : start + size].view(like.numpy().dtype).reshape(shape)
    if len(block) <= REUSE_UP_TO_BYTES:
        # The tensor's storage holds `array`, so this waits for the batch's last view.
        weakref.finalize(array, _spare.append, block).atexit = False
    return torch.from_numpy(array)


def _block(size: int) -> np.ndarray:
    with suppress(IndexError):
        while True:
            spare = _spare.pop()  # atomic, so two threads never get the same
            if size <= len(spare) <= 2 * size:
                return spare
    # Room for a larger batch later costs nothing until it is written to. NumPy asks for huge pages.
    return np.empty(size + size // 8, np.uint8)

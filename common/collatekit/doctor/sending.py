"""Whether a batch could leave a worker."""

import os
import pickle
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from .._core.nested import data_of, leaves, tensor_attributes
from ..containers import Packed, Padded

MOST_TENSORS = 256  # in a batch; the usual limit of 1024 open files is shared by several batches


def why_unpicklable(value: Any) -> str:
    try:
        with open(os.devnull, "wb") as nowhere:
            pickle.dump(value, nowhere)
    except Exception as error:
        # Locks and shared values do pickle, but only while a process is being started.
        return "" if "through inheritance" in str(error) else str(error)
    return ""


def why_unsendable(batch: Any) -> str:
    """What is wrong with the batch, worded to follow "the batch", or "" if nothing is."""
    if reason := why_unpicklable(batch):
        return (
            f"can't be pickled ({reason}), so a worker could never send it, and the loader would "
            "wait for ever. Define classes at module level, under their own names."
        )
    if (count := sum(1 for _ in tensors_of(batch))) > MOST_TENSORS:
        return (
            f"holds {count:,} separate tensors. From a worker each takes a file descriptor (Too "
            "many open files). Join them with torch.cat or Pack()."
        )
    return ""


def tensors_of(batch: Any) -> Iterator[Tensor]:
    try:
        parts = leaves(batch)
    except Exception:  # another library's mapping, which can't be iterated
        return
    for leaf in parts:
        if isinstance(leaf, Padded | Packed):  # whose sizes and offsets are sent too
            yield from tensors_of(vars(leaf))
        else:
            yield from data_of(leaf) or tensor_attributes(leaf).values()

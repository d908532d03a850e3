"""`leaks` asks whether a sample's values turn up in the batch. Do they turn up in its own row?"""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.nested import Path
from ..containers import Packed, Padded
from ..leaks.matching import SAMPLE_SIZE, as_reals, gaps
from .outputs import leaves_of, parts_of, tensors_of


def row_errors(
    batched: Any, alone: list[Any], in_order: bool, path: Path = (), parents: tuple = ()
) -> Iterator[tuple[Path, float]]:
    """For each part of the output, how far off the worst sample's row is.

    Args:
        batched: The output for the batch.
        alone: The output for each of its samples alone.
        in_order: Whether the rows must be in that order. They needn't if the collate sorts.
        path: Where in the whole output this part is.
        parents: The ids of the objects that hold it.
    """
    if layouts := list(_layouts(batched, alone)):
        yield path, min(_error(rows, alone, in_order) for rows in layouts)
    elif parts_of(batched) is None and len(values_in(batched)) > 1:
        # With no rows, anywhere will do. That is for whole numbers, which `leaks` doesn't compare.
        yield path, _error([batched], alone, in_order=False)
    elif id(batched) not in parents:
        own = [parts_of(each) or {} for each in alone]
        for key, part in (parts_of(batched) or {}).items():
            if all(key in parts for parts in own):
                theirs = [parts[key] for parts in own]
                yield from row_errors(part, theirs, in_order, (*path, key), (*parents, id(batched)))


def scalar_errors(batched: Any, alone: list[Any]) -> Iterator[float]:
    """How far each scalar is from the sum of the samples' own, or from any mean of them."""
    own_leaves = [dict(leaves_of(each)) for each in alone]
    for path, leaf in leaves_of(batched):
        values = [tensors_of(each) for each in (leaf, *(own.get(path) for own in own_leaves))]
        if all(len(found) == 1 and found[0].numel() == 1 for found in values):
            result, *own = (found[0].real.item() for found in values)
            nearest_mean = min(max(result, min(own)), max(own))
            gap = min(abs(result - sum(own)), abs(result - nearest_mean))
            yield gap / (max(map(abs, own)) or 1) if math.isfinite(result) else math.inf


def values_in(value: Any) -> np.ndarray:
    """All of its numbers, flat. A text or a list of ids counts as one number, its checksum."""
    is_ids = isinstance(value, list) and all(isinstance(x, int) for x in value)
    if is_ids or isinstance(value, str):
        return np.array([zlib.crc32(ascii(value).encode())], dtype=np.float64)
    if isinstance(value, list):
        return np.concatenate([values_in(entry) for entry in value])
    found = [np.empty(0)]
    for _, leaf in leaves_of(value):
        if isinstance(leaf, str):
            found.append(values_in(leaf))
        found += map(_flat, tensors_of(leaf))
    return np.concatenate(found)


def _flat(x: Tensor) -> np.ndarray:
    if x.is_nested:
        return values_in(x.unbind())
    wide = torch.complex128 if x.is_complex() else torch.float64
    return as_reals(x.detach().to_dense().cpu().to(wide).resolve_conj().numpy())


def _layouts(batched: Any, alone: list[Any]) -> Iterator[list[Any]]:
    """Each way to cut it into one row per sample."""
    if isinstance(batched, Padded | Packed) or getattr(batched, "is_nested", False):
        yield list(batched.unbind())
    elif isinstance(batched, list | tuple):
        if len(batched) == len(alone) and all(len(own) == 1 for own in alone):
            yield [[entry] for entry in batched]
    elif isinstance(batched, Tensor | np.ndarray) and tensors_of(batched):
        x = tensors_of(batched)[0].detach().to_dense()
        for dim in range(x.dim()):
            if all(own.ndim == x.dim() for own in alone):
                sizes = [own.shape[dim] for own in alone]
            else:  # squeeze() took a batch dim of 1
                sizes = [1] * len(alone)
            if x.shape[dim] == len(alone) and set(sizes) == {1}:
                yield list(x.unbind(dim))


def _error(rows: list[Any], alone: list[Any], in_order: bool) -> float:
    ordered = [np.sort(values_in(row)) for row in rows]
    errors = []
    for place, own in enumerate(alone):
        wanted = values_in(own)
        wanted = wanted[np.isfinite(wanted)][:: math.ceil(len(wanted) / SAMPLE_SIZE) or 1]
        places = [ordered[place]] if in_order else ordered
        errors.append(min(gaps(wanted, row).max(initial=0) for row in places))
    return float(max(errors))

"""List the ways in which the plain arguments of a call could hold one row per sample.

A plain argument is any that isn't a `Padded`. Beside a batch of three samples, a tensor of [3, 8]
may be a label for each sample, which a module that runs alone has to get row by row. Or it may be
three learned queries, which every sample gets whole. The shape can't tell, so this file lists the
candidates, and alone/finding_batch_dims.py tries them.

    >>> call = (torch.zeros(3, 8),), {}
    >>> possible_batch_dims(call, batch_size=3)
    [{(0, 0): 0}, {}]

A path such as (0, 0) leads into the pair (args, kwargs), here to the first of the args.
"""

from itertools import islice, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.nested import Path, children, leaves
from .._core.records import fields_of, rebuild
from ..containers import Padded
from .extent import BatchSize, Extent
from .table import Call
from .tensor import Ragged

# For each value that has a row per sample, the dim of those rows, like `in_dims` of `torch.vmap`.
BatchDims = dict[Path, int]

MOST_CANDIDATES = 64


def possible_batch_dims(call: Call, batch_size: int) -> list[BatchDims]:
    """The candidates. The first, which splits all that it can, is the likeliest.

    If there are more than `MOST_CANDIDATES`, the list stops at one more than that.
    """
    if batch_size <= 1:
        return [{}]
    args, kwargs = call
    arguments: dict[Path, Any] = {(0, index): value for index, value in enumerate(args)}
    arguments |= {(1, name): value for name, value in kwargs.items()}
    return _combinations(arguments, batch_size)


def _combinations(values: dict[Path, Any], batch_size: int) -> list[BatchDims]:
    """The ways to choose one candidate for each of the `values`."""
    options = [_candidates(value, path, batch_size) for path, value in values.items()]
    combinations = []
    for chosen in islice(product(*options), MOST_CANDIDATES + 1):
        merged: BatchDims = {}
        for batch_dims in chosen:
            merged |= batch_dims
        combinations.append(merged)
    return combinations


def _candidates(value: Any, path: Path, batch_size: int) -> list[BatchDims]:
    candidates: list[BatchDims] = []
    if type(value) in (Tensor, np.ndarray):
        candidates += [{path: dim} for dim, size in enumerate(value.shape) if size == batch_size]
    elif _is_plain_sequence(value, batch_size):
        candidates.append({path: 0})

    # Or the value isn't split itself, though what it holds may be.
    members = {(*path, key): member for key, member in (children(value) or {}).items()}
    candidates += _combinations(members, batch_size)

    if type(value) is int and value == batch_size:  # it may be len(x), which is 1 for a sample
        candidates.append({path: 0})
    return candidates


def _is_plain_sequence(value: Any, length: int) -> bool:
    if not isinstance(value, list | tuple) or len(value) != length:
        return False
    if hasattr(value, "_fields"):  # a namedtuple holds fields, and not rows
        return False
    return not any(isinstance(x, (Ragged, Padded, Extent, BatchSize)) for x in leaves(value))


def select_rows(value: Any, batch_dims: BatchDims, rows: list[int], path: Path = ()) -> Any:
    """A call, or its part at `path`, with only those `rows` of the values in `batch_dims`."""
    if path not in batch_dims:
        members = children(value)
        if not members:
            return value
        selected = {}
        for key, member in members.items():
            selected[key] = select_rows(member, batch_dims, rows, (*path, key))
        return rebuild(value, selected)

    dim = batch_dims[path]
    if isinstance(value, Tensor):
        return torch.cat([value.narrow(dim, row, 1) for row in rows], dim)
    if isinstance(value, np.ndarray):
        return value.take(rows, dim)
    if isinstance(value, int):
        return len(rows)
    return rebuild(value, {index: value[row] for index, row in enumerate(rows)})


def value_at(call: Call, path: Path) -> Any:
    value: Any = call
    for key in path:
        value = fields_of(value)[key]
    return value

"""The plain arguments of a module that runs alone, which may or may not hold a row per sample.

Three labels beside three samples have to be dealt out. Three learned queries must not be. Their
sizes can't tell the two apart, so this only lists the readings, and `alone` tries them.
"""

from collections.abc import Iterator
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

Reading = dict[Path, int]  # the values that have a row per sample, and the dim of those rows

MOST_READINGS = 64


def possible_batch_dims(call: Call, count: int) -> list[Reading]:
    """The likeliest first, which deals out all that it can. Over `MOST_READINGS`, some are cut."""
    arguments = {(side, key): x for side in (0, 1) for key, x in fields_of(call[side]).items()}
    return _combined(arguments, count) if count > 1 else [{}]


def _combined(parts: dict[Any, Any], count: int) -> list[Reading]:
    choices = product(*(list(_choices(part, path, count)) for path, part in parts.items()))
    return [
        {path: dim for reading in choice for path, dim in reading.items()}
        for choice in islice(choices, MOST_READINGS + 1)
    ]


def _choices(value: Any, path: Path, count: int) -> Iterator[Reading]:
    if type(value) in (Tensor, np.ndarray):
        yield from ({path: dim} for dim, size in enumerate(value.shape) if size == count)
    elif isinstance(value, list | tuple) and len(value) == count and _is_plain(value):
        yield {path: 0}
    parts = children(value) or {}
    yield from _combined({(*path, key): part for key, part in parts.items()}, count)
    if type(value) is int and value == count:  # it may be len(x)
        yield {path: 0}


def _is_plain(value: Any) -> bool:
    kinds = Ragged, Padded, Extent, BatchSize
    return not hasattr(value, "_fields") and not any(isinstance(x, kinds) for x in leaves(value))


def rows_of(value: Any, reading: Reading, rows: list[int], path: Path = ()) -> Any:
    """A call, or a part of one, with just those `rows` of what has a row per sample."""
    if path not in reading:
        parts = children(value)
        if not parts:
            return value
        own = {key: rows_of(part, reading, rows, (*path, key)) for key, part in parts.items()}
        return rebuild(value, own)
    if isinstance(value, Tensor):
        return torch.cat([value.narrow(reading[path], row, 1) for row in rows], reading[path])
    if isinstance(value, np.ndarray):
        return value.take(rows, reading[path])
    if isinstance(value, int):
        return len(rows)
    return rebuild(value, {place: value[row] for place, row in enumerate(rows)})


def value_at(call: Call, path: Path) -> Any:
    value: Any = call
    for key in path:
        value = fields_of(value)[key]
    return value

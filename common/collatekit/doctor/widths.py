"""The fields of a batch that have one size for all samples, while others vary.

A sample has their padding alone too, if they have any, so no comparison can show its effect.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.nested import leaves_with_paths
from ..leaks.samples import shapes_in, tensors_in_object
from .padding import field_name

_FEWEST_SIZES = 4  # fewer may go together by chance
_IN_STEP = 0.98  # a correlation


@dataclass
class Field:
    name: str
    shape: tuple[int, ...]  # in a batch that holds the last sample twice
    varies: bool
    is_filled_up: bool  # to one size by the collate function, from each sample's own


def fields_in(samples: list[Any], batch_of: Callable[[list[Any]], Any]) -> list[Field]:
    """The tensors of a batch that have a dim beside the batch's."""
    shapes: dict[str, list[tuple[int, ...]]] = {}
    extents: dict[str, list[list[int]]] = {}
    for sample in samples:
        tensors = {}
        for path, leaf in leaves_with_paths(batch_of([sample, sample])):
            for x in tensors_in_object(leaf):
                if x.dim() > 1 and x.numel() and x.layout == torch.strided and not x.is_nested:
                    tensors[field_name(path)] = x
        for name, x in tensors.items():
            shapes.setdefault(name, []).append(tuple(x.shape))
            extents.setdefault(name, []).append(_extents(x))

    sizes = [[size for shape in shapes_in(sample) for size in shape] for sample in samples]
    fields = []
    for name, seen in shapes.items():
        varies = len(set(seen)) > 1 or len(seen) < len(samples)
        is_filled_up = not varies and _go_together(sizes, extents[name])
        fields.append(Field(name, seen[-1], varies, is_filled_up))
    return fields


def _extents(x: Tensor) -> list[int]:
    """For each dim, the size without the equal slices at its end, and then at its start."""
    extents = []
    for dim in range(x.dim()):
        slices = x.detach().movedim(dim, 0).reshape(x.size(dim), -1)
        changes = (slices[1:] != slices[:-1]).any(1).nonzero().flatten().tolist()
        extents += [changes[-1] + 1, len(slices) - changes[0] - 1] if changes else [0, 0]
    return extents


def _go_together(sizes: list[list[int]], extents: list[list[int]]) -> bool:
    """Whether some extent grows with some size. Both have a row for each sample."""
    for size in zip(*sizes, strict=False):
        for extent in zip(*extents, strict=True):
            if min(len(set(size)), len(set(extent))) < _FEWEST_SIZES:
                continue
            if np.corrcoef(size, extent)[0, 1] > _IN_STEP:
                return True
    return False

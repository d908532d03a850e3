"""Read a few samples of a loader without running it, and tell their sizes."""

import math
import random
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader

from .._core.nested import children, data_of, tensor_attributes

MOST_READ = 32
Shapes = list[tuple[int, ...]]


def indices_to_read(loader: DataLoader[Any]) -> list[int]:
    """From all over a map-style dataset, and the same each time."""
    dataset: Any = loader.dataset
    # A subset's indices, since the other samples may not be meant for this loader.
    indices = getattr(loader.sampler, "indices", range(len(dataset)))
    places = random.Random(0).sample(range(len(indices)), min(MOST_READ, len(indices)))
    return [int(indices[place]) for place in sorted(places)]


def sample_at(dataset: Any, index: int) -> Any:
    """As a loader gets it."""
    fetch_many = getattr(dataset, "__getitems__", None)
    return fetch_many([index])[0] if fetch_many else dataset[index]


def shapes_in(value: Any) -> Shapes:
    """Of the tensors, arrays, lists of numbers, texts and images in a sample or a batch."""
    is_numbers = isinstance(value, list) and all(isinstance(x, int | float) for x in value)
    if is_numbers or isinstance(value, str):
        return [(len(value),)]
    if isinstance(value, Tensor) and value.is_nested:
        return [(value.numel(),)]
    if isinstance(value, Tensor | np.ndarray):
        return [tuple(value.shape)]
    if isinstance(getattr(value, "size", None), tuple):
        return [value.size]
    parts = children(value)
    inside = tensors_in_object(value) if parts is None else parts.values()
    return [shape for part in inside for shape in shapes_in(part)]


def tensors_in_object(leaf: Any) -> list[Tensor]:
    return data_of(leaf) or list(tensor_attributes(leaf).values())


def total_size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))

"""The batches that a check compares, made with the user's own collate function."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.nested import children, data_of, mapped, tensor_attributes
from ..containers import tight
from ..inference.inputs import CollateFn
from ..leaks.randomness import NoChance


def shapes_in(value: Any) -> list[tuple[int, ...]]:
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
    if parts is None:
        return shapes_in(tuple(data_of(value) or tensor_attributes(value).values()))
    return [shape for part in parts.values() for shape in shapes_in(part)]


def size_of(value: Any) -> int:
    return sum(math.prod(shape) for shape in shapes_in(value))


def reseed() -> None:
    """So that every run draws the same. `NoChance` takes care of torch's random numbers."""
    random.seed(0)
    np.random.seed(0)


@dataclass
class Batches:
    samples: list[Any]
    collate: CollateFn
    trims: bool  # whether a sample alone loses the padding that Pad(size=...) gave it

    def of(self, indices: Sequence[int]) -> Any:
        # Copies, since the collate function or the model may write to them.
        samples = [mapped(self.samples[index], _cloned) for index in indices]
        reseed()
        with NoChance(by_position=True):
            return self.collate(samples)

    def alone(self, index: int, copies: int = 1) -> Any:
        batch = self.of([index] * copies)
        return tight(batch) if self.trims else batch

    def by_size(self) -> list[int]:
        return sorted(range(len(self.samples)), key=lambda index: size_of(self.samples[index]))

    def have_one_shape(self) -> bool:
        return len({repr(shapes_in(self.alone(index))) for index in self.by_size()}) == 1

    def keep_their_order(self) -> bool:
        """False if the collate function sorts, so that two samples give one batch in any order."""
        smallest, *others = self.by_size()
        for other in others:
            if shapes_in(self.samples[other]) != shapes_in(self.samples[smallest]):
                ours, swapped = self.of([smallest, other]), self.of([other, smallest])
                if all(map(_are_equal, data_of(ours), data_of(swapped))):
                    return False
        return True


def _cloned(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf


def _are_equal(x: Tensor, y: Tensor) -> bool:
    if x.is_nested:
        return all(map(_are_equal, x.unbind(), y.unbind()))
    return torch.equal(x.to_dense().nan_to_num(), y.to_dense().nan_to_num())

"""The batches that a check compares, made with the user's own collate function."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.nested import data_of, mapped
from ..containers import tight
from ..inference.inputs import CollateFn
from ..leaks.randomness import NoChance
from ..leaks.samples import shapes_in, total_size


def size_of(value: Any) -> int:
    return total_size(shapes_in(value))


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

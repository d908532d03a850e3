"""Choose a short and a long sample of a loader, and batch them with its own collate function."""

import copy
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from .._core.nested import children, data_of, leaves, tensor_attributes
from ..leaks.randomness import NoChance
from .seeding import reseed

CANDIDATES = 32


@dataclass(frozen=True)
class Choice:
    """What the report says of a chosen sample."""

    index: int
    shapes: list[tuple[int, ...]]  # of the parts of a batch that holds it twice
    own_shapes: list[tuple[int, ...]]  # of its own parts
    checksum: float  # to notice if another run of the script gets another sample

    def sizes_unlike(self, other: "Choice") -> list[tuple[int, int]]:
        """Its size and the other's, for each dim in which the two samples differ."""
        pairs: list[tuple[int, int]] = []
        for own, theirs in zip(self.own_shapes, other.own_shapes, strict=False):
            pairs += zip(own, theirs, strict=False)
        return [(own, theirs) for own, theirs in pairs if own != theirs]


class Pair:
    """A short sample and a long one. The short one is the smaller in as many dims as possible."""

    def __init__(self, samples: dict[int, Any], collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate
        candidates = []
        for index, sample in samples.items():
            batch = self._batch_of([sample, sample])
            choice = Choice(index, _shapes_in(batch), _shapes_in(sample), _checksum(batch))
            candidates.append((choice, sample))
        if not candidates:
            raise ValueError("the loader has no samples")
        self.sizes_vary = len({repr(choice.own_shapes) for choice, _ in candidates}) > 1
        # A collate function may round sizes up. Of the samples that get the same size from it,
        # the largest has the least padding, so only that one is kept.
        candidates.sort(key=lambda candidate: _size(candidate[0].own_shapes))
        candidates = list({repr(each[0].shapes): each for each in candidates}.values())
        candidates.sort(key=lambda candidate: _size(candidate[0].shapes))

        # Not the extremes. The smallest may be too short for the model, and the largest is slow.
        def merit(pair: tuple[int, int]) -> tuple[int, float]:
            short, long = pair
            growth = _growth(candidates[short][0], candidates[long][0])
            return growth, -abs(short - 0.15 * len(candidates)) - abs(long - 0.75 * len(candidates))

        pairs = [(short, long) for long in range(len(candidates)) for short in range(long + 1)]
        self.choices, self._samples = zip(
            *(candidates[i] for i in max(pairs, key=merit)), strict=True
        )

    def batch(self, which: list[int]) -> Any:
        """A batch with the short sample for each 0, and the long one for each 1."""
        return self._batch_of([self._samples[number] for number in which])

    def has_random_collate(self) -> bool:
        first = self.batch([0, 0])
        second = self._batch_of([self._samples[0]] * 2, seed=1)
        return _checksum(first) != _checksum(second)

    def _batch_of(self, samples: list[Any], seed: int = 0) -> Any:
        reseed()
        torch.manual_seed(seed)
        with NoChance(by_position=True):
            return self._collate([_copy(sample) for sample in samples])  # it may change them


def collates(samples: dict[int, Any], collate: Callable[[list[Any]], Any]) -> bool:
    """Whether the collate function takes a short and a long sample."""
    try:
        Pair(samples, collate).batch([0, 1])
    except Exception:
        return False
    return True


def draw_samples(loader: DataLoader[Any]) -> dict[int, Any]:
    """The samples to choose from, by their index. They are the same in every run."""
    reseed()
    return dict(_candidates(loader))


def _candidates(loader: DataLoader[Any]) -> Iterator[tuple[int, Any]]:
    dataset: Any = loader.dataset
    if isinstance(dataset, IterableDataset):
        yield from enumerate(islice(dataset, CANDIDATES))
        return
    # A subset's indices, since the other samples may not be meant for this loader.
    indices = getattr(loader.sampler, "indices", range(len(dataset)))
    for place in sorted(
        random.Random(0).sample(range(len(indices)), min(CANDIDATES, len(indices)))
    ):
        index = int(indices[place])
        try:
            fetches_many = getattr(dataset, "__getitems__", None)
            sample = fetches_many([index])[0] if fetches_many else dataset[index]
        except Exception:  # the loader's part of the report names it
            continue
        if sample is not None:
            yield index, sample


def _copy(sample: Any) -> Any:
    try:
        return copy.deepcopy(sample)
    except Exception:  # such as an open file in it
        return sample


def _shapes_in(value: Any) -> list[tuple[int, ...]]:
    """Of tensors, arrays, lists of numbers, images and text, which a script may pad in its loop."""
    if isinstance(value, str):
        return [(len(value),)]
    if isinstance(value, list) and value and all(isinstance(x, int | float) for x in value):
        return [(len(value),)]
    if isinstance(value, Tensor) and value.is_nested:
        return [(value.numel(),)]
    if isinstance(value, Tensor | np.ndarray):
        return [tuple(value.shape)]
    if isinstance(getattr(value, "size", None), tuple):
        return [value.size]
    parts = children(value)
    inside = list(parts.values()) if parts is not None else _tensors_in_object(value)
    return [shape for part in inside for shape in _shapes_in(part)]


def _tensors_in_object(leaf: Any) -> list[Tensor]:
    return data_of(leaf) or list(tensor_attributes(leaf).values())


def _checksum(batch: Any) -> float:
    total = 0.0
    for leaf in leaves(batch):
        if isinstance(leaf, str):
            total += sum(leaf.encode(errors="replace"))
        for x in _tensors_in_object(leaf):
            if x.layout == torch.strided and not x.is_nested:
                total += x.detach().cpu().to(torch.complex128).abs().nan_to_num(0, 0).sum().item()
    return total


def _size(shapes: list[tuple[int, ...]]) -> int:
    return sum(int(np.prod(shape)) for shape in shapes)


def _growth(short: Choice, long: Choice) -> int:
    """In how many dims `long` is larger, less two for each in which it is smaller."""
    if list(map(len, short.shapes)) != list(map(len, long.shapes)):
        return int(_size(long.shapes) > _size(short.shapes))
    growth = 0
    for ours, theirs in zip(short.shapes, long.shapes, strict=True):
        for own, other in zip(ours, theirs, strict=True):
            growth += (other > own) - 2 * (other < own)
    return growth

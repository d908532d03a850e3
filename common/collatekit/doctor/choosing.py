"""Choose a short and a long sample of a loader, and batch them with its own collate function."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from .._core.nested import data_of, leaves
from ..leaks.randomness import NoChance
from ..leaks.samples import (
    MOST_READ,
    Shapes,
    indices_to_read,
    sample_at,
    shapes_in,
    tensors_in_object,
    total_size,
)
from .seeding import reseed


@dataclass(frozen=True)
class Choice:
    """What the report says of a chosen sample."""

    index: int
    shapes: Shapes  # of the parts of a batch that holds it twice
    own_shapes: Shapes  # of its own parts
    checksum: float  # to notice if another run of the script gets another sample


class Pair:
    """A short sample and a long one. The short one is the smaller in as many dims as possible."""

    def __init__(self, samples: dict[int, Any], collate: Callable[[list[Any]], Any]) -> None:
        self._collate, self._candidates = collate, list(samples.values())
        candidates = []
        for index, sample in samples.items():
            batch = self._batch_of([sample, sample])
            choice = Choice(index, shapes_in(batch), shapes_in(sample), _checksum(batch))
            candidates.append((choice, sample))
        if not candidates:
            raise ValueError("the loader has no samples")
        self.sizes_vary = len({repr(choice.own_shapes) for choice, _ in candidates}) > 1
        # A collate function may round sizes up. Of the samples that get the same size from it,
        # the largest has the least padding, so only that one is kept.
        candidates.sort(key=lambda candidate: total_size(candidate[0].own_shapes))
        candidates = list({repr(each[0].shapes): each for each in candidates}.values())
        candidates.sort(key=lambda candidate: total_size(candidate[0].shapes))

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

    def fields(self) -> list[list[Tensor]]:
        """For each [B, L] tensor of a batch, the row that each candidate has without padding."""
        rows: defaultdict[int, list[Tensor]] = defaultdict(list)
        for sample in self._candidates:
            for place, x in enumerate(data_of(self._batch_of([sample, sample]))):
                if x.dim() == 2 and x.numel() and x.layout == torch.strided and not x.is_nested:
                    rows[place].append(x[0].detach().to("cpu", copy=True))
        return list(rows.values())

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
        yield from enumerate(islice(dataset, MOST_READ))
        return
    for index in indices_to_read(loader):
        try:
            sample = sample_at(dataset, index)
        except Exception:  # the loader's part of the report names it
            continue
        if sample is not None:
            yield index, sample


def _copy(sample: Any) -> Any:
    try:
        return copy.deepcopy(sample)
    except Exception:  # such as an open file in it
        return sample


def _checksum(batch: Any) -> float:
    total = 0.0
    for leaf in leaves(batch):
        if isinstance(leaf, str):
            total += sum(leaf.encode(errors="replace"))
        for x in tensors_in_object(leaf):
            if x.layout == torch.strided and not x.is_nested:
                total += x.detach().cpu().to(torch.complex128).abs().nan_to_num(0, 0).sum().item()
    return total


def _growth(short: Choice, long: Choice) -> int:
    """In how many dims `long` is larger, less two for each in which it is smaller."""
    if list(map(len, short.shapes)) != list(map(len, long.shapes)):
        return int(total_size(long.shapes) > total_size(short.shapes))
    growth = 0
    for ours, theirs in zip(short.shapes, long.shapes, strict=True):
        for own, other in zip(ours, theirs, strict=True):
            growth += (other > own) - 2 * (other < own)
    return growth

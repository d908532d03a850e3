"""Choose a short and a long sample of a loader, and batch them with its own collate function."""

import copy
import operator
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement, islice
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
from .widths import Field, fields_in

_CLEARLY_LARGER = 1.3  # times
_CLEARLY_WIDER = 1.5  # one image's aspect ratio over another's


@dataclass(frozen=True)
class Choice:
    """What the report says of a chosen sample."""

    index: int
    shapes: Shapes  # of the parts of a batch that holds it twice
    own_shapes: Shapes  # of its own parts
    checksums: list[int]  # of that batch's parts. They show if another run gets another sample.


class Pair:
    """A short sample and a long one. The short one is the smaller in as many dims as possible."""

    def __init__(self, samples: dict[int, Any], collate: Callable[[list[Any]], Any]) -> None:
        self._collate, self._candidates = collate, list(samples.values())
        choices = []
        for index, sample in samples.items():
            batch = self._batch_of([sample, sample])
            choices.append(Choice(index, shapes_in(batch), shapes_in(sample), _checksums(batch)))
        if not choices:
            raise ValueError("the loader has no samples")
        self.sizes_vary = len({repr(choice.own_shapes) for choice in choices}) > 1
        short, long = _best_pair(choices)
        self.choices = short, long
        self._samples = samples[short.index], samples[long.index]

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

    def widths(self) -> list[Field]:
        return fields_in(self._candidates, self._batch_of)

    def has_random_collate(self) -> bool:
        first = self.batch([0, 0])
        second = self._batch_of([self._samples[0]] * 2, seed=1)
        return _checksums(first) != _checksums(second)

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


def _checksums(batch: Any) -> list[int]:
    checksums = []
    for leaf in leaves(batch):
        if isinstance(leaf, str | int):
            checksums.append(zlib.crc32(str(leaf).encode(errors="replace")))
        for x in tensors_in_object(leaf):
            if x.layout == torch.strided and not x.is_nested:
                values = x.detach().cpu().to(torch.complex128).numpy(force=True)
                checksums.append(zlib.crc32(values.tobytes()))
    return checksums


def _best_pair(choices: list[Choice]) -> tuple[Choice, Choice]:
    # A collate function may round sizes up. Of the samples that get the same size from it,
    # the largest have the least padding, so only those are kept.
    choices = sorted(choices, key=lambda choice: total_size(choice.own_shapes))
    largest = {repr(choice.shapes): choice for choice in choices}
    sizes = sorted(largest, key=lambda size: total_size(largest[size].shapes))
    kept = [c for c in reversed(choices) if c.own_shapes == largest[repr(c.shapes)].own_shapes]
    ranks = {choice.index: sizes.index(repr(choice.shapes)) for choice in kept}
    kept.sort(key=lambda choice: ranks[choice.index])

    def merit(pair: tuple[Choice, Choice]) -> tuple[float, ...]:
        short, long = pair
        # With equal labels, a prediction that meets the other sample's label would go unnoticed.
        unlike_parts = sum(map(operator.ne, short.checksums, long.checksums))
        factors = _factors(short, long)
        # A model that resizes its images by itself gives those of one aspect ratio one size.
        unlike_aspects = sum(max(part) >= _CLEARLY_WIDER * min(part) for part in factors if part)
        clearly_larger = sum(factor >= _CLEARLY_LARGER for part in factors for factor in part)
        # Not the extremes. The smallest may be too short for the model, and the largest is slow.
        distance = abs(ranks[short.index] - 0.15 * len(sizes))
        distance += abs(ranks[long.index] - 0.75 * len(sizes))
        return _growth(short, long), unlike_parts, unlike_aspects, clearly_larger, -distance

    return max(combinations_with_replacement(kept, 2), key=merit)


def _factors(short: Choice, long: Choice) -> list[list[float]]:
    """For each part of a batch, how many times larger `long` is in the dims that differ."""
    factors = []
    for ours, theirs in zip(short.shapes, long.shapes, strict=False):
        sizes = zip(ours, theirs, strict=False)
        factors.append([other / own for own, other in sizes if own and own != other])
    return factors


def _growth(short: Choice, long: Choice) -> int:
    """In how many dims `long` is larger, less two for each in which it is smaller."""
    if list(map(len, short.shapes)) != list(map(len, long.shapes)):
        return int(total_size(long.shapes) > total_size(short.shapes))
    growth = 0
    for ours, theirs in zip(short.shapes, long.shapes, strict=True):
        for own, other in zip(ours, theirs, strict=True):
            growth += (other > own) - 2 * (other < own)
    return growth

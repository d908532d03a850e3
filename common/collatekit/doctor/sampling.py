"""Draw an epoch from a loader's own sampler, and see whether it fits the dataset."""

import contextlib
import copy
import math
import numbers
import random
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, RandomSampler, SequentialSampler

from .._core.advice.findings import Findings

EPOCHS = 5  # that a random sampler gets, to reach the end of the dataset
DRAWS_PER_SAMPLE = 100  # an index costs far less to draw than its sample does to read
LEAST_DRAWS = 10_000
AS_SAMPLER = "A batch sampler goes in as batch_sampler=, not as sampler=."


@dataclass
class Epoch:
    """What the loader would ask of the dataset, batch by batch."""

    batches: list[Any] = field(default_factory=list)
    is_whole: bool = False


def draw_epoch(loader: DataLoader[Any], max_samples: int | None, found: Findings) -> Epoch:
    """A long epoch is drawn only in part. One that can't work is reported, and left empty."""
    dataset: Any = loader.dataset
    size = len(dataset)
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    limit = 10 * size + LEAST_DRAWS  # the sampler may be endless
    if max_samples is not None:
        limit = min(limit, max(LEAST_DRAWS, DRAWS_PER_SAMPLE * max_samples))
    if size > limit and _is_stock(sampler, size):
        return _part_of_stock_epoch(sampler, size, limit)

    with contextlib.suppress(Exception):  # on a copy where possible, so that no epoch is used up
        sampler = copy.deepcopy(sampler, {id(dataset): dataset})
    try:
        epoch = _draw(sampler, limit)
    except Exception as error:
        found.loader_problem(f"The sampler raises {error!r}.")
        return Epoch()
    if reason := _why_unusable(loader, epoch.batches, size):
        found.loader_problem(reason)
        return Epoch()
    if epoch.is_whole:
        _check_coverage(loader, sampler, epoch, limit, found)
    return epoch


def flat_indices(drawn: Any) -> list[int]:
    """The whole numbers in it, at any depth. A dataset may take other keys too."""
    if hasattr(drawn, "tolist"):
        drawn = drawn.tolist()
    if isinstance(drawn, list):
        return [index for part in drawn for index in flat_indices(part)]
    if isinstance(drawn, int | numbers.Integral):
        return [int(drawn)]
    return []


def _draw(sampler: Any, limit: int) -> Epoch:
    batches: list[Any] = []
    count = 0
    for drawn in sampler:
        if count >= limit:
            return Epoch(batches)
        batches.append(drawn)
        count += max(1, len(flat_indices(drawn)))
    return Epoch(batches, is_whole=True)


def _is_stock(sampler: Any, size: int) -> bool:
    """Whether it is what DataLoader makes of `batch_size` and `shuffle`, for this dataset."""
    if type(sampler) is not BatchSampler:
        return False
    order: Any = sampler.sampler
    if type(order) not in (RandomSampler, SequentialSampler):
        return False
    return len(order) == len(order.data_source) == size


def _part_of_stock_epoch(sampler: BatchSampler, size: int, limit: int) -> Epoch:
    """Batches like its own, the last included. It would itself shuffle every index first."""
    count = min(len(sampler), math.ceil(limit / sampler.batch_size))
    if not count:
        return Epoch()
    chooser = random.Random(0)
    last = len(sampler) - 1
    batches = []
    for number in [*sorted(chooser.sample(range(last), count - 1)), last]:
        start = number * sampler.batch_size
        batch = list(range(start, min(start + sampler.batch_size, size)))
        if isinstance(sampler.sampler, RandomSampler):
            batch = chooser.sample(range(size), len(batch))
        batches.append(batch)
    return Epoch(batches)


def _why_unusable(loader: DataLoader[Any], batches: list[Any], size: int) -> str:
    if not batches:
        return "The loader gives no batch. With drop_last, the dataset needs at least a full one."
    if loader.batch_sampler is not None and not all(hasattr(x, "__len__") for x in batches):
        return "The batch_sampler yields single indices. Pass it as sampler=, with a batch_size."
    if loader.batch_size and any(isinstance(index, list) for index in batches[0]):
        return f"The sampler yields lists, so each sample is a whole batch. {AS_SAMPLER}"
    highest = max(flat_indices(batches), default=-1)
    if highest >= size:
        return (
            f"The sampler asks for sample {highest:,}, and the dataset has {size:,}. Build "
            "the sampler from this dataset."
        )
    return ""


def _check_coverage(loader: Any, sampler: Any, epoch: Epoch, limit: int, found: Findings) -> None:
    indices, size = flat_indices(epoch.batches), len(loader.dataset)
    if not indices:
        return
    seen = set(indices)
    distinct = len(seen)
    for _ in range(EPOCHS - 1):
        if size - 1 not in seen:
            seen.update(flat_indices(_draw(sampler, limit).batches))
    if _misses_the_end(loader, sampler, seen, size, len(indices) // len(epoch.batches)):
        found.loader_problem(
            f"The sampler never draws a sample past {max(seen):,}, and the dataset has "
            f"{size:,}. Build it from the whole dataset, or give the loader a Subset."
        )
    elif (len(indices), distinct) != (size, size):
        found.remark(
            f"An epoch draws {len(indices):,} samples, {distinct:,} of them distinct, of the "
            f"dataset's {size:,}."
        )


def _misses_the_end(loader: Any, sampler: Any, seen: set[int], size: int, batch_size: int) -> bool:
    if hasattr(getattr(sampler, "sampler", sampler), "indices"):  # a subset on purpose
        return False
    usual_gap = (max(seen) + 1) / len(seen) - 1  # that ranks or random draws leave between indices
    allowed_gap = 10 * usual_gap
    if loader.drop_last or getattr(sampler, "drop_last", False):
        allowed_gap += batch_size - 1
    return size - 1 - max(seen) > allowed_gap

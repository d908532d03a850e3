"""Batches of records with equally many ids, which stack with no padding and no offsets.

This file needs only torch, so you can copy it:

    sizes = [len(features[2]) for features, _ in dataset]
    sampler = SameSizeBatchSampler(sizes, batch_size=32)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=...)
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch.utils.data import Sampler


class SameSizeBatchSampler(Sampler[list[int]]):
    """Batches the indices of records of equal size, in a new order each epoch.

    Args:
        sizes: The number of ids in each record.
        batch_size: The most records in a batch.
        budget: The most ids in a batch, instead of `batch_size`. A larger record goes alone.
        seed: Decides the order, together with the epoch. Give every process the same one.
        rank: This process's number, from 0.
        world_size: The number of processes. Each gets equally many batches.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        batch_size: int | None = None,
        budget: int | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        self.seed, self.rank, self.world_size = seed, rank, world_size
        self.epoch = 0

        self.groups = defaultdict(list)  # for each size, the indices of its records
        for index, size in enumerate(sizes):
            self.groups[int(size)].append(index)

        if batch_size and not budget:
            self.batch_sizes = dict.fromkeys(self.groups, batch_size)
        elif budget and not batch_size:
            self.batch_sizes = {size: max(1, budget // max(size, 1)) for size in self.groups}
        else:
            raise ValueError("Give either batch_size or budget.")

        if len(self) * world_size > len(sizes):
            raise ValueError(
                f"{len(sizes)} records can't give {world_size} processes equally many batches. "
                "Use fewer processes or larger batches."
            )

    def set_epoch(self, epoch: int) -> None:
        """Choose the next loop's order, as when you resume. Otherwise each loop is a new epoch."""
        self.epoch = epoch

    def __len__(self) -> int:
        batches = 0
        for size, indices in self.groups.items():
            batches += math.ceil(len(indices) / self.batch_sizes[size])
        return math.ceil(batches / self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        rng = random.Random(f"{self.seed} {self.epoch}")
        self.epoch += 1

        batches = []
        for size, indices in self.groups.items():
            order, step = rng.sample(indices, len(indices)), self.batch_sizes[size]
            batches += [order[start : start + step] for start in range(0, len(order), step)]

        # A process with a batch too many would wait for the others forever, so split the largest.
        while len(batches) % self.world_size:
            largest = max(batches, key=len)
            half = math.ceil(len(largest) / 2)
            batches.append(largest[half:])
            del largest[half:]

        shuffled = rng.sample(batches, len(batches))
        yield from shuffled[self.rank :: self.world_size]

"""Batches of records with equally many ids, which stack with no padding and no offsets."""

import random
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch.utils.data import Sampler


class SameSizeBatchSampler(Sampler[list[int]]):
    """A batch holds at most `batch_size` records, or at most `budget` ids."""

    def __init__(
        self,
        sizes: Sequence[int],
        batch_size: int | None = None,
        budget: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        groups = defaultdict(list)
        for index, size in enumerate(sizes):
            groups[size].append(index)
        self.groups = [
            (indices, batch_size or max(1, (budget or 0) // max(size, 1)))
            for size, indices in groups.items()
        ]
        self.shuffle, self.seed, self.epoch = shuffle, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return sum(len(range(0, len(indices), step)) for indices, step in self.groups)

    def __iter__(self) -> Iterator[list[int]]:
        rng, batches = random.Random(f"{self.seed} {self.epoch}"), []
        self.epoch += 1
        for indices, step in self.groups:
            order = rng.sample(indices, len(indices)) if self.shuffle else indices
            batches += [order[start : start + step] for start in range(0, len(order), step)]
        yield from rng.sample(batches, len(batches)) if self.shuffle else batches

"""Batches of records with equally many ids, which stack with no padding and no offsets."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from torch.utils.data import Sampler

from examplekit import ranks
from examplekit.args import TrainArgs
from examplekit.batching import share_out, too_few_for_ranks


class SameSizeBatchSampler(Sampler[list[int]]):
    """A batch holds at most `batch_size` records, or at most `budget` ids."""

    def __init__(
        self,
        sizes: Sequence[int],
        batch_size: int | None = None,
        budget: int | None = None,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        groups = defaultdict(list)
        for index, size in enumerate(sizes):
            groups[size].append(index)
        self.groups = [
            (indices, batch_size or max(1, (budget or 0) // max(size, 1)))
            for size, indices in groups.items()
        ]
        self.seed, self.rank, self.world_size, self.epoch = seed, rank, world_size, 0

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        batches = sum(len(range(0, len(indices), step)) for indices, step in self.groups)
        return -(-batches // self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        rng, batches = random.Random(f"{self.seed} {self.epoch}"), []
        self.epoch += 1
        for indices, step in self.groups:
            order = rng.sample(indices, len(indices))
            batches += [order[start : start + step] for start in range(0, len(order), step)]
        while len(batches) % self.world_size:  # halve the largest, for equal steps on every rank
            largest = max(batches, key=len)
            half = (len(largest) + 1) // 2
            batches.append(largest[half:])
            del largest[half:]
        yield from rng.sample(batches, len(batches))[self.rank :: self.world_size]


def same_size_sampler(args: TrainArgs, sizes: Sequence[int], training: bool) -> Iterable[list[int]]:
    """This rank's batches."""
    limits = sizes, args.batch_size, args.budget, args.seed
    if not training:
        return share_out(SameSizeBatchSampler(*limits))
    sampler = SameSizeBatchSampler(*limits, ranks.rank(), ranks.count())
    if len(sampler) * ranks.count() > len(sizes):
        raise too_few_for_ranks(len(sizes))
    return sampler

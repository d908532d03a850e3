"""`BucketStream`: batches of similar size from data that can only be read in order."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

from ._core.grouping import Cost
from .sampler import BucketBatchSampler, check_integer

Sample = TypeVar("Sample")


class BucketStream(IterableDataset[list[Sample]], Generic[Sample]):
    """Yield lists of samples of similar `size_of(sample)`, holding `buffer` samples at a time.

    It yields whole batches, so give the DataLoader `batch_size=None` and your `collate_fn`.

    >>> sorted(BucketStream(["a", "long", "b", "wide"], len, batch_size=2))
    [['a', 'b'], ['long', 'wide']]
    """

    def __init__(
        self,
        iterable: Iterable[Sample],
        size_of: Callable[[Sample], Any],
        *,
        batch_size: int | None = None,
        budget: float | None = None,
        buffer: int = 10_000,
        seed: int = 0,
        cost: Cost = math.prod,
    ) -> None:
        self._limits: dict[str, Any] = {"batch_size": batch_size, "budget": budget, "cost": cost}
        BucketBatchSampler([], seed=seed, **self._limits)  # checks the arguments
        check_integer("buffer", buffer, batch_size or 1)
        self.iterable, self.size_of, self.seed = iterable, size_of, seed
        self.buffer = buffer - buffer % (batch_size or 1)  # so that every batch is full
        self._epoch, self._epoch_is_set, self._started = 0, False, False

    def set_epoch(self, epoch: int) -> None:
        check_integer("epoch", epoch, 0)
        self._epoch, self._epoch_is_set = epoch, True

    def __iter__(self) -> Iterator[list[Sample]]:
        if self._started and isinstance(self.iterable, Iterator):
            raise ValueError(
                "This BucketStream reads an iterator, which an earlier pass has used up. Give it "
                "something that can be iterated again, such as an IterableDataset."
            )
        stream, samples = [self.seed % 2**64, self._epoch], iter(self.iterable)
        self._epoch, self._started = self._epoch + 1, True
        if worker := get_worker_info():
            # A worker counts epochs on a copy, so the loader's seed, new each epoch, stands in.
            stream.append(worker.id if self._epoch_is_set else worker.seed)
            if not isinstance(self.iterable, IterableDataset):  # which shares itself out, as usual
                samples = islice(samples, worker.id, None, worker.num_workers)

        rng = np.random.default_rng(stream)
        held: list[tuple[Any, Sample]] = []
        while True:
            held += ((self.size_of(x), x) for x in islice(samples, self.buffer - len(held)))
            sizes = [size for size, _ in held]
            batches = list(BucketBatchSampler(sizes, seed=int(rng.integers(2**63)), **self._limits))
            ended = len(held) < self.buffer
            # One batch waits for the next round, so that a last sample isn't left alone.
            waiting = batches.pop() if not ended and len(batches) > 1 else []
            for batch in batches:
                yield [held[index][1] for index in batch]
            if ended:
                return
            held = [held[index] for index in waiting]

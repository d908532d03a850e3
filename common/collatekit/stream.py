"""`BucketStream`: batches of similar size from data that can only be read in order."""

import io
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from ._core.grouping import Cost
from ._core.sizes import check_integer
from .sampler import BucketBatchSampler

Sample = TypeVar("Sample")


class BucketStream(IterableDataset[list[Sample]], Generic[Sample]):
    """Yield lists of samples of similar `size_of(sample)`, holding `buffer` samples at a time.

    It yields whole batches, so give the DataLoader `batch_size=None` and your `collate_fn`.

    >>> sorted(BucketStream(["a", "long", "b", "wide"], len, batch_size=2))
    [['a', 'b'], ['long', 'wide']]
    """

    _shared: torch.Tensor
    _times_set: int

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
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A worker has a copy of the stream, so what must outlast it or reach it is shared:
        # the epoch that was set, how often one was, and how an iterator's first pass began.
        vars(self).update({"_shared": torch.zeros(3, dtype=torch.int64), "_times_set": 0} | state)
        self._shared.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        check_integer("epoch", epoch, 0)
        self._shared[0] = epoch
        self._shared[1] += 1

    def __iter__(self) -> Iterator[list[Sample]]:
        epoch, times_set, _ = self._shared.tolist()
        if times_set != self._times_set:
            self._epoch, self._epoch_is_set, self._times_set = epoch, True, times_set
        stream, worker = [self.seed % 2**64, self._epoch], get_worker_info()
        self._epoch += 1
        if worker:
            # A worker counts epochs on a copy, so the loader's seed, new each epoch, stands in.
            stream.append(worker.id if self._epoch_is_set else worker.seed)
        if not worker or isinstance(self.iterable, IterableDataset):  # which shares itself out
            samples = iter(self.iterable)
        elif isinstance(self.iterable, Sequence):
            samples = islice(self.iterable, worker.id, None, worker.num_workers)
        elif worker.id == 0:
            # One reader: several would share a file's offset, or each shuffle in their own way.
            samples = iter(self.iterable)
        else:
            return

        held = [(self.size_of(x), x) for x in islice(samples, self.buffer)]
        if isinstance(self.iterable, Iterator):
            self._refuse_if_used([size for size, _ in held])
        rng = np.random.default_rng(stream)
        while True:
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
            held += ((self.size_of(x), x) for x in islice(samples, self.buffer - len(held)))

    def _refuse_if_used(self, first_sizes: list[Any]) -> None:
        """A forked worker gets a generator unused, but not the file that it may be reading."""
        before, beginning = int(self._shared[2]), 1 + zlib.crc32(repr(first_sizes).encode())
        is_file = isinstance(self.iterable, io.IOBase)
        if self._started or (before and (is_file or before != beginning)):
            raise ValueError(
                "This BucketStream reads an iterator, which an earlier pass has used up. Give it "
                "something that can be iterated again, such as an object whose __iter__ opens "
                "the file."
            )
        self._started, self._shared[2] = True, beginning

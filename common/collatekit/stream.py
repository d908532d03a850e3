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

from ._core.epochs import TooFewSamples
from ._core.grouping import Cost, Groups
from ._core.ranks import Ranked
from ._core.sizes import check_integer
from .sampler import BucketBatchSampler

Sample = TypeVar("Sample")


class BucketStream(Ranked, IterableDataset[list[Sample]], Generic[Sample]):
    """Yield lists of samples of similar size, from data that can only be read in order.

    It yields whole batches, so give the DataLoader `batch_size=None` and your `collate_fn`. It has
    no `len()`, no saved state and no `mean_batch_size`. So under a budget, divide the summed loss
    by a fixed number, such as a typical batch size.

    Args:
        iterable: The samples. With workers, an `IterableDataset` shares itself out, a list is
            shared out by position, and anything else is read by the first worker alone. A file or
            a generator lasts one pass, and a pass that finds it used up is refused.
        size_of: A function from a sample to its size, which is a number or a tuple of them.
        batch_size: The most samples in a batch. Give this, a `budget`, or both.
        budget: The most that `len(batch) * cost(largest size in each dim)` may be.
        buffer: How many samples are held and grouped at a time.
        seed: The seed of the shuffling. The batches change with every pass. With workers they
            also follow torch's seed, unless you call `set_epoch`.
        cost: A function from a tuple of sizes to one sample's cost. The default is their product.
        rank: Which share of the batches this process takes. Inside a process group, this and
            `world_size` must be given.
        world_size: The number of processes. Each must read the same samples in the same order,
            and takes equally many of the batches. If each reads a shard of its own, pass
            `rank=0, world_size=1`, and train inside `DistributedDataParallel.join()`.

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
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._set_rank(rank, world_size)
        self._limits: dict[str, Any] = {"batch_size": batch_size, "budget": budget, "cost": cost}
        self._steps([], seed)  # checks the arguments
        per_step = (batch_size or 1) * self.world_size
        check_integer("buffer", buffer, per_step)
        self.iterable, self.size_of, self.seed = iterable, size_of, seed
        self.buffer = buffer - buffer % per_step  # so that every batch is full
        self._epoch, self._epoch_is_set, self._started = 0, False, False
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A worker has a copy of the stream, so what must outlast it or reach it is shared:
        # the epoch that was set, how often one was, and how an iterator's first pass began.
        vars(self).update({"_shared": torch.zeros(3, dtype=torch.int64), "_times_set": 0} | state)
        self._shared.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass draw the batches of that `epoch`, in persistent workers too.

        With several ranks and with workers, only the order of the batches changes without this.
        """
        check_integer("epoch", epoch, 0)
        self._shared[0] = epoch
        self._shared[1] += 1

    def __iter__(self) -> Iterator[list[Sample]]:
        self._require_rank_in_a_group()  # which may have formed since the stream was made
        epoch, times_set, _ = self._shared.tolist()
        if times_set != self._times_set:
            self._epoch, self._epoch_is_set, self._times_set = epoch, True, times_set
        stream, worker = [self.seed % 2**64, self._epoch], get_worker_info()
        self._epoch += 1
        # A worker counts epochs on a copy, so the loader's seed, new each epoch, stands in. That
        # seed may differ between ranks, which must agree on the batches: there it sets their order.
        reorder = None
        if worker and self._epoch_is_set:
            stream.append(worker.id)
        elif worker and self.world_size > 1:
            stream.append(worker.id)
            reorder = np.random.default_rng(worker.seed)
        elif worker:
            stream.append(worker.seed)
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
            steps = self._steps([size for size, _ in held], int(rng.integers(2**63)))
            ended = len(held) < self.buffer
            # One step waits for the next round, so that a last sample isn't left alone.
            waiting = steps.pop() if not ended and len(steps) > 1 else []
            if reorder:
                reorder.shuffle(steps)
            for step in steps:
                yield [held[index][1] for index in sorted(step[self.rank].tolist())]
            if ended:
                return
            held = [held[index] for batch in waiting for index in sorted(batch.tolist())]
            held += ((self.size_of(x), x) for x in islice(samples, self.buffer - len(held)))

    def _steps(self, sizes: list[Any], seed: int) -> list[Groups]:
        """One buffer's steps, each with a batch for every rank."""
        try:
            sampler = BucketBatchSampler(
                sizes, seed=seed, rank=self.rank, world_size=self.world_size, **self._limits
            )
        except TooFewSamples:
            raise ValueError(
                f"The last {len(sizes)} samples of this BucketStream, or of one worker's share, "
                f"can't be split so that {self.world_size} ranks take the same number of steps.\n"
                "Fix: use fewer ranks or workers, or a larger batch_size or budget."
            ) from None
        return sampler._plan(epoch=0)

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

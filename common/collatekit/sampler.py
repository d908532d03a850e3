"""`BucketBatchSampler`: batches of similar size, so that little of each is padding."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ._core.epochs import EpochSampler
from ._core.errors import sample_name
from ._core.fitting import as_shapes, cheapest, fit_shapes
from ._core.grouping import Capacity, Cost, Groups, group, jitter
from ._core.sizes import as_columns, check_budget, check_integer, over_budget

_TRIALS = 3  # shuffled groupings that the number of batches under a budget is taken from
_ATTEMPTS = 8  # shuffled groupings tried per epoch, before the unshuffled one stands in
_FOR_RANKS = "Use fewer ranks, a larger batch_size or budget, or drop_last=True with a batch_size."


class BucketBatchSampler(EpochSampler):
    """Yield lists of indices whose samples have similar sizes, so that a batch has little padding.

    Pass it to a DataLoader as `batch_sampler`, and give the loader no `batch_size`, `shuffle` or
    `drop_last`. Every sample comes once per epoch, and `len()` is exact and the same in every
    epoch. Each `for` loop over the sampler starts a new epoch, even if you leave it early. The
    costliest batch opens the first epoch, so that running out of memory happens at once.

    With a `budget` or `shapes`, batches hold different numbers of samples. So sum the loss and
    divide it by `mean_batch_size`: a mean over the batch would give large samples more weight.

    Args:
        sizes: Each sample's size, as [N] or [N, k], such as lengths or (height, width) pairs.
            With k > 1 it groups in all dims at once.
        batch_size: The most samples in a batch. A remainder of one is spread where it can be,
            since BatchNorm fails on it. Give this, a `budget`, or both.
        budget: The most that `len(batch) * cost(largest size in each dim)` may be. A sample over
            the budget gets a batch of its own, and a warning. With `Pad(multiple_of=...)`, round
            the sizes up first.
        cost: A function from a tuple of k sizes to one sample's cost. The default is their
            product, which suits images. `sum` suits sentence pairs.
        shuffle: Whether the batches and their order change with the epoch. With False they are
            the same every time, costliest first. They are still grouped by size, so sort
            predictions back by the indices.
        seed: The seed of the shuffling. All ranks need the same one.
        drop_last: Whether to drop `N % (batch_size * world_size)` samples, drawn anew each epoch.
            With `shapes` it drops each shape's remainder, unless that is all the shape has. With a
            budget alone it drops nothing.
        rank: Which share of the batches this process takes. Inside a process group, this and
            `world_size` must be given.
        world_size: The number of processes. All take the same number of steps, of similar cost,
            with no sample lost or repeated. Where that is impossible, the constructor raises.
        shapes: How many padded shapes to fit to the sizes, or a list of them. Each batch then
            holds samples of one shape, and `Pad(shapes=sampler.shapes)` pads to it. With n shapes,
            a compiler meets at most 2n batch shapes. The sizes must be those of one `Pad` field,
            in the order of its `dims`. A sample that fits no shape is an error.

    >>> list(BucketBatchSampler([9, 2, 8, 3], batch_size=2, shuffle=False))
    [[0, 2], [1, 3]]
    """

    shapes: list[tuple[int, ...]] | None = None

    def __init__(
        self,
        sizes: Any,
        *,
        batch_size: int | None = None,
        budget: float | None = None,
        cost: Cost = math.prod,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        shapes: int | Sequence[Any] | None = None,
    ) -> None:
        if batch_size is None and budget is None:
            raise ValueError("BucketBatchSampler needs a batch_size, a budget, or both.")
        if batch_size is not None:
            check_integer("batch_size", batch_size, 1)
        if budget is not None:
            check_budget(budget)
        super().__init__(shuffle, seed, rank, world_size)

        # No attribute is called batch_size: Accelerate would drop the batches that are smaller.
        self._capacity = Capacity(batch_size, budget, cost)
        self._sizes = as_columns(sizes)
        self.drop_last = drop_last

        self._kept = self._sizes.shape[1]
        if shapes is not None and self._kept:
            self._plan_shapes(shapes)
            return
        if drop_last and batch_size is not None:
            self._kept -= self._kept % (batch_size * self.world_size)
        self._oversized = self._find_oversized()
        self._total = self._count_batches()

    def _settings(self) -> Sequence[Any]:
        limits = (self._capacity.max_samples, self._capacity.budget)
        own = (self.seed, self.shuffle, self._kept, self._total, self.world_size, *limits)
        return (*own, len(self.shapes)) if self.shapes else own

    def _samples_per_epoch(self) -> int:
        return self._kept

    def _plan_shapes(self, shapes: Any) -> None:
        """Give each sample its shape, and each shape its number of batches."""
        if (self._sizes % 1).any():
            raise ValueError("shapes needs sizes that are whole numbers.")
        sizes = self._sizes.astype(np.int64)
        if not isinstance(shapes, Iterable):
            check_integer("shapes", shapes, 1)
            shapes = fit_shapes(sizes, shapes)
        self.shapes = list(known := as_shapes(shapes, len(sizes)))
        chosen = cheapest(known, sizes, sample_name)
        self._sizes = np.array(known)[chosen].T
        self._swaps_ranks = False  # so that a rank, too, meets the same shapes in every epoch
        self._find_oversized(stacklevel=4)

        used = np.unique(chosen)
        self._members = [np.flatnonzero(chosen == number) for number in used]
        counts = np.array(list(map(len, self._members)))
        room = np.array([self._capacity(known[number]) for number in used])
        if self.drop_last and self._capacity.max_samples:
            counts = np.where(counts > room, counts - counts % room, counts)
        batches, self._kept = -(-counts // room), int(counts.sum())
        self._total = self._even_total([batches.sum()], self._kept, _FOR_RANKS)
        for _ in range(self._total - batches.sum()):
            batches[(counts / batches).argmax()] += 1
        self._splits = list(zip(counts.tolist(), batches.tolist(), strict=True))

    def _find_oversized(self, stacklevel: int = 3) -> np.ndarray:
        budget = self._capacity.budget
        oversized = over_budget(budget, self._sizes, self._capacity.cost)
        if oversized.any():
            first = int(oversized.argmax())
            warnings.warn(
                f"{oversized.sum()} sample(s) cost more than budget={budget} and get a batch each; "
                f"the first is sample {first}, of size {self._sizes[:, first].tolist()}. "
                "Raise the budget, or shrink them, if memory runs out.",
                stacklevel=stacklevel,
            )
        return oversized

    def _count_batches(self) -> int:
        """The number of batches over all ranks, which every epoch is then made to have."""
        if self._capacity.budget is None:
            counts = [math.ceil(self._kept / self._capacity(()))]
        else:
            counts = [len(self._group(None))]
            if self.shuffle:
                trials = (len(self._group(self._rng(0, trial))) for trial in range(_TRIALS))
                counts.insert(0, max(*counts, *trials))
        return self._even_total(counts, self._kept, _FOR_RANKS)

    def _group(self, rng: np.random.Generator | None) -> Groups:
        samples = self._sizes.shape[1]
        # What drop_last drops is drawn anew each epoch, so that no size is always left out.
        chosen = np.arange(samples) if rng is None else rng.permutation(samples)
        chosen = np.sort(chosen[: self._kept])
        alone, rest = chosen[self._oversized[chosen]], chosen[~self._oversized[chosen]]
        keys = sizes = self._sizes.take(rest, axis=1)
        if rng is not None and len(rest):
            typical = self._capacity(tuple(np.median(sizes, axis=1).tolist()))
            keys = jitter(sizes, max(typical / 4, 1.5), rng)
        return [*alone[:, None], *(rest[g] for g in group(sizes, keys, self._capacity, rng))]

    def _groups(self, rng: np.random.Generator) -> Groups:
        if self.shapes:  # split evenly, a shape's batches have two sizes at most
            drawn = map(rng.permutation, self._members) if self.shuffle else self._members
            pairs = zip(drawn, self._splits, strict=True)
            return [batch for own, (kept, n) in pairs for batch in np.array_split(own[:kept], n)]
        attempts = (self._group(rng) for _ in range(_ATTEMPTS if self.shuffle else 0))
        return next((g for g in attempts if len(g) <= self._total), None) or self._group(None)

    def _costs(self, members: np.ndarray, counts: np.ndarray) -> np.ndarray:
        largest = np.maximum.reduceat(members, counts.cumsum() - counts, axis=1)  # [k, batches]
        return counts * [self._capacity.cost(size) for size in zip(*largest.tolist(), strict=True)]

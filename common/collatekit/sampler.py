"""`BucketBatchSampler`: batches of similar size, so that little of each is padding."""

import math
import numbers
import warnings
import zlib
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from ._core.grouping import Capacity, Cost, Groups, group, jitter, split_until

# A saved position is a place in a plan, so a change to the grouping needs a new version.
STATE_VERSION = 2  # 1 has the same plans, and no checksum of the plan
_TRIALS = 3  # shuffled groupings that the number of batches under a budget is taken from
_ATTEMPTS = 8  # shuffled groupings tried per epoch, before the unshuffled one stands in


class BucketBatchSampler(Sampler[list[int]]):
    """Yield lists of indices whose `sizes` ([N] or [N, k]) are alike in every dim.

    A batch holds at most `batch_size` samples, and `len(batch) * cost(largest size in each dim)`
    stays within `budget`; give either or both. Pass it to a DataLoader as `batch_sampler`.

    >>> list(BucketBatchSampler([9, 2, 8, 3], batch_size=2, shuffle=False))
    [[0, 2], [1, 3]]
    """

    _checksum = (-1, 0)  # the epoch that was planned last, and the checksum of its plan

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
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        if batch_size is None and budget is None:
            raise ValueError("BucketBatchSampler needs a batch_size, a budget, or both.")
        if batch_size is not None:
            check_integer("batch_size", batch_size, 1)
        if budget is not None and not (isinstance(budget, numbers.Real) and 0 < budget < math.inf):
            raise ValueError(f"budget must be a positive number, not {budget!r}.")
        check_integer("seed", seed, -math.inf)
        check_integer("world_size", world_size, 1)
        check_integer("rank", rank, 0)
        if rank >= world_size:
            raise ValueError(f"rank must be below world_size={world_size}, not {rank}.")

        # No attribute is called batch_size: Accelerate would drop the batches that are smaller.
        self._capacity = Capacity(batch_size, budget, cost)
        self._sizes = _as_columns(sizes)  # [k, N]
        self.shuffle, self.seed, self.drop_last = shuffle, int(seed), drop_last
        self.rank, self.world_size = rank, world_size

        self._kept = self._sizes.shape[1]
        if drop_last and batch_size is not None:
            self._kept -= self._kept % (batch_size * world_size)
        self._oversized = self._find_oversized()
        self._total = self._count_batches()

        self._epoch = 0
        self._position = 0  # batches of this epoch that were drawn
        self._used = False  # whether the next pass moves on to the next epoch

    def __len__(self) -> int:
        return self._total // self.world_size

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so nothing here runs until a batch is drawn.
        if self._used:
            self._epoch, self._position = self._epoch + 1, 0
        self._used = True
        epoch, start = self._epoch, self._position
        for position, batch in enumerate(self._plan(epoch)[start:], start + 1):
            if self._epoch == epoch and self._used:  # else a later pass or set_epoch took over
                self._position = position
            yield sorted(batch.tolist())
        if self._epoch == epoch and self._used:
            self._epoch, self._position, self._used = epoch + 1, 0, False

    @property
    def sampler(self) -> "BucketBatchSampler":
        """Itself. Lightning and Accelerate call `set_epoch` on `batch_sampler.sampler`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. A position just loaded for the same epoch is kept."""
        check_integer("epoch", epoch, 0)
        if self._used or epoch != self._epoch:
            self._epoch, self._position, self._used = int(epoch), 0, False

    def state_dict(self) -> dict[str, int]:
        return {
            "version": STATE_VERSION,
            "epoch": self._epoch,
            "position": self._position,
            "fingerprint": self._fingerprint,
            "plan": self._checksum_of(self._epoch) if self._position else 0,
        }

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass yield the rest of the saved epoch."""
        if state.get("version") not in (1, STATE_VERSION):
            raise ValueError(
                f"This sampler state has version {state.get('version')!r}, and this collatekit "
                f"reads up to version {STATE_VERSION}. Load it with the collatekit that saved it."
            )
        # The plan itself is compared too, since no setting shows what a `cost` function does.
        if state["position"] and (
            state["fingerprint"] != self._fingerprint
            or (state["version"] > 1 and state["plan"] != self._checksum_of(state["epoch"]))
        ):
            raise ValueError(
                "This state was saved in mid-epoch by a sampler with other sizes or settings, so "
                "resuming would lose and repeat samples. Build the sampler as it was, or start "
                f"the epoch again with set_epoch({state['epoch']})."
            )
        self._epoch, self._position, self._used = state["epoch"], state["position"], False

    @cached_property
    def _fingerprint(self) -> int:
        limits = (self._capacity.max_samples, self._capacity.budget)
        settings = (self.seed, self.shuffle, self._kept, self._total, self.world_size, *limits)
        flat = [float(setting or 0) for setting in settings]
        return zlib.crc32(np.concatenate([self._sizes.ravel(), flat]).astype("<f8").tobytes())

    def _checksum_of(self, epoch: int) -> int:
        if self._checksum[0] != epoch:
            self._plan(epoch)
        return self._checksum[1]

    def _rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed % 2**64, *stream])

    def _find_oversized(self) -> np.ndarray:
        """[N], True for samples that are over budget even alone."""
        budget, cost = self._capacity.budget, self._capacity.cost
        if budget is None or cost(tuple(self._sizes.max(1, initial=0).tolist())) <= budget:
            return np.zeros(self._sizes.shape[1], bool)
        oversized = np.array(
            [cost(size) > budget for size in zip(*self._sizes.tolist(), strict=True)]
        )
        if oversized.any():
            first = int(oversized.argmax())
            warnings.warn(
                f"{oversized.sum()} sample(s) cost more than budget={budget} and get a batch each; "
                f"the first is sample {first}, of size {self._sizes[:, first].tolist()}. "
                "Raise the budget, or shrink them, if memory runs out.",
                stacklevel=3,
            )
        return oversized.astype(bool)

    def _count_batches(self) -> int:
        """The number of batches over all ranks, which every epoch is then made to have."""
        if self._capacity.budget is None:
            counts = [math.ceil(self._kept / self._capacity(()))]
        else:
            counts = [len(self._group(None))]
            if self.shuffle:
                trials = (len(self._group(self._rng(0, trial))) for trial in range(_TRIALS))
                counts.insert(0, max(*counts, *trials))
        for count in counts:
            total = math.ceil(count / self.world_size) * self.world_size
            if total <= self._kept:
                return total
        raise ValueError(
            f"{self._kept} samples in {counts[-1]} batches can't be split so that "
            f"world_size={self.world_size} ranks take the same number of steps. Use fewer ranks, "
            "a larger batch_size or budget, or drop_last=True with a batch_size."
        )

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

    def _plan(self, epoch: int) -> Groups:
        """This rank's batches. Every rank works out the same plan and takes its share."""
        if self._total == 0:
            return []
        rng = self._rng(1, epoch)
        attempts = (self._group(rng) for _ in range(_ATTEMPTS if self.shuffle else 0))
        groups = next((g for g in attempts if len(g) <= self._total), None) or self._group(None)
        groups = split_until(groups, self._total)

        counts = np.array([len(members) for members in groups])
        indices = np.concatenate(groups)
        members = self._sizes.take(indices, axis=1)
        largest = np.maximum.reduceat(members, counts.cumsum() - counts, axis=1)  # [k, batches]
        costs = counts * [self._capacity.cost(size) for size in zip(*largest.tolist(), strict=True)]
        # Ranks wait for each other at every step, so a step's batches are neighbours in cost.
        steps = np.argsort(-costs, kind="stable").reshape(-1, self.world_size)
        if self.shuffle:
            start = 1 if epoch == 0 else 0  # the costliest first: out of memory shows at once
            steps[start:] = rng.permuted(rng.permutation(steps[start:]), axis=1)
        whole = np.concatenate([indices, counts, steps.ravel()]).astype("<i8")
        self._checksum = epoch, zlib.crc32(whole.tobytes())
        return [groups[index] for index in steps[:, self.rank]]


def _as_columns(sizes: Any) -> np.ndarray:
    try:
        array = np.asarray(list(sizes) if isinstance(sizes, Iterator) else sizes)
    except ValueError:
        array = np.asarray(None)
    if array.ndim not in (1, 2) or array.dtype.kind not in "iuf" or 0 in array.shape[1:]:
        raise ValueError(
            "sizes must be one number per sample, or one row of k numbers per sample, as in "
            "[len(tokens) for tokens in data] or [image.shape[-2:] for image in data]."
        )
    columns = np.atleast_2d(array.T)
    invalid = ~(np.isfinite(columns) & (columns >= 0)).all(0)
    if invalid.any():
        first = int(invalid.argmax())
        raise ValueError(f"sizes[{first}] is {array[first]}; sizes must be finite and at least 0.")
    return np.array(columns, np.float64 if array.dtype.kind == "f" else np.int64, order="C")


def check_integer(name: str, value: object, minimum: float) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        bound = f" from {minimum} up" if minimum > -math.inf else ""
        raise ValueError(f"{name} must be an integer{bound}, not {value!r}.")

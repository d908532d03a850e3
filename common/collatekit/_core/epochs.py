"""What the batch samplers share: epochs of one length, ranks, and resuming."""

import math
import warnings
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from .grouping import Groups, split_until
from .progress import Progress
from .ranks import Ranked
from .sizes import check_integer

# A saved position is a place in a plan, so a change to the grouping needs a new version.
STATE_VERSION = 2  # 1 has the same plans, and no checksum of the plan


class TooFewSamples(ValueError):
    """The ranks can't take equal steps without a sample being lost or repeated."""


class EpochSampler(Ranked, Sampler[list[int]]):
    """Every rank works out the same groups for an epoch, and takes its share of them."""

    _sizes: np.ndarray  # [k, N]
    _total: int  # batches in an epoch, over all ranks
    _swaps_ranks = True  # whether a step's batches go to the ranks at random
    _checksum = (-1, 0)  # the epoch that was planned last, and the checksum of its plan
    _progress: Progress | None = None  # of the latest pass

    def __init__(self, shuffle: bool, seed: int, rank: int | None, world_size: int | None) -> None:
        check_integer("seed", seed, -math.inf)
        self._set_rank(rank, world_size)
        self.shuffle, self.seed = shuffle, int(seed)
        self._epoch = 0
        self._position = 0  # batches of this epoch that were drawn
        self._used = False  # whether the next pass moves on to the next epoch

    def _groups(self, rng: np.random.Generator) -> Groups:
        """An epoch's batches, `_total` or fewer."""
        raise NotImplementedError

    def _costs(self, members: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Each batch's cost, from the sizes [k, N] of its `counts` members, batch after batch."""
        raise NotImplementedError

    def _settings(self) -> Sequence[Any]:
        """The numbers, besides the sizes, that a saved position depends on."""
        raise NotImplementedError

    def _samples_per_epoch(self) -> int:
        return self._sizes.shape[1]

    def __len__(self) -> int:
        return self._total // self.world_size

    def __iter__(self) -> Iterator[list[int]]:
        self._require_rank_in_a_group()  # which may have formed since the sampler was made
        return _Pass(self)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_progress": None}  # no loader is drawing from a copy

    @property
    def mean_batch_size(self) -> float:
        """The mean number of samples in a batch, over an epoch and all ranks.

        Divide a batch's summed loss by it, and every sample weighs the same. A mean over the
        batch would give the samples of small batches more weight.
        """
        return self._samples_per_epoch() / max(self._total, 1)

    @property
    def sampler(self) -> "EpochSampler":
        """The sampler itself. Lightning and Accelerate call `batch_sampler.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Make the next `for` loop yield that `epoch`, which counts from 0.

        Without this call, each loop takes the next epoch. A position that was just loaded for the
        same epoch is kept.
        """
        check_integer("epoch", epoch, 0)
        progress = self._progress
        if progress and progress.epoch != epoch:
            if progress.prefetched and progress.most_steps == 0:
                warnings.warn(
                    f"set_epoch({epoch}) comes after the loader's workers have begun epoch "
                    f"{progress.epoch}, so their pass keeps that order. Call it before the loader "
                    "is iterated. With Lightning, use ResumableLoader in place of DataLoader.",
                    stacklevel=2,
                )
            self._progress = None
        if self._used or epoch != self._epoch:
            self._epoch, self._position, self._used = int(epoch), 0, False

    def state_dict(self, steps_done: int | None = None) -> dict[str, int]:
        """Say where to resume, so that no sample is lost.

        Args:
            steps_done: How many batches the current `for` loop over the loader has trained on.
                Count from 0 in each loop, after a resume too. Without it, a state that is taken
                while workers may have read ahead starts its epoch again.

        Returns:
            A dict of integers: the epoch, the position in it, checksums and a format version. All
            ranks can load the same one.
        """
        progress = self._progress
        if steps_done is not None:
            progress = progress or Progress(*self._next_start())
            return self._state_at(progress.epoch, progress.position_after(steps_done))
        if progress and progress.is_ahead:
            return self._state_at(progress.epoch, 0)
        return self._state_at(self._epoch, self._position)

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next `for` loop yield the rest of the saved epoch.

        Args:
            state: What `state_dict` returned. One from the middle of an epoch is refused by a
                sampler that would plan that epoch otherwise. A state of version 1 loads too, but
                can't show that `cost` has changed.
        """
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
        self._progress = None

    def _state_at(self, epoch: int, position: int) -> dict[str, int]:
        return {
            "version": STATE_VERSION,
            "epoch": epoch,
            "position": int(position),
            "fingerprint": self._fingerprint,
            "plan": self._checksum_of(epoch) if position else 0,
        }

    def _next_start(self) -> tuple[int, int]:
        """The epoch and the position at which the next pass begins."""
        return (self._epoch + 1, 0) if self._used else (self._epoch, self._position)

    @cached_property
    def _fingerprint(self) -> int:
        flat = [float(setting or 0) for setting in self._settings()]
        return zlib.crc32(np.concatenate([self._sizes.ravel(), flat]).astype("<f8").tobytes())

    def _checksum_of(self, epoch: int) -> int:
        if self._checksum[0] != epoch:
            self._plan(epoch)
        return self._checksum[1]

    def _rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed % 2**64, *stream])

    def _even_total(self, counts: Sequence[int], samples: int, fix: str) -> int:
        """The first of these numbers of batches that can be raised to go round the ranks evenly."""
        for count in counts:
            total = math.ceil(count / self.world_size) * self.world_size
            if total <= samples:
                return total
        raise TooFewSamples(
            f"{samples} samples in {counts[-1]} batches can't be split so that "
            f"world_size={self.world_size} ranks take the same number of steps. {fix}"
        )

    def _plan(self, epoch: int) -> list[Groups]:
        """The epoch's steps, each with a batch for every rank."""
        if self._total == 0:
            return []
        rng = self._rng(1, epoch)
        groups = split_until(self._groups(rng), self._total)
        counts = np.array([len(members) for members in groups])
        indices = np.concatenate(groups)
        costs = self._costs(self._sizes.take(indices, axis=1), counts)
        # Ranks wait for each other at every step, so a step's batches are neighbours in cost.
        steps = np.argsort(-costs, kind="stable").reshape(-1, self.world_size)
        if self.shuffle:
            start = 1 if epoch == 0 else 0  # the costliest first: out of memory shows at once
            shuffled = rng.permutation(steps[start:])
            steps[start:] = rng.permuted(shuffled, axis=1) if self._swaps_ranks else shuffled
        whole = np.concatenate([indices, counts, steps.ravel()]).astype("<i8")
        self._checksum = epoch, zlib.crc32(whole.tobytes())
        return [[groups[index] for index in step] for step in steps.tolist()]


class _Pass(Iterator[list[int]]):
    """A sampler's iterator. It begins its epoch only when a batch is drawn.

    torchdata's `StatefulDataLoader` saves its state with each batch that it draws, and loads it
    after the sampler's. So this state counts the drawn batches, however far ahead they are.
    """

    def __init__(self, sampler: EpochSampler) -> None:
        self._sampler = sampler
        self._progress: Progress | None = None
        self._batches: Groups = []

    def __next__(self) -> list[int]:
        sampler, progress = self._sampler, self._progress or self._begin()
        batch = None
        if progress.drawn < len(self._batches):
            batch = self._batches[progress.drawn]
            progress.drawn += 1
        else:
            progress.asked_past_end += 1
        if sampler._progress is progress and sampler._used:  # or set_epoch or a pass took over
            sampler._epoch, sampler._position = self._place()
            sampler._used = batch is not None
        if batch is None:
            raise StopIteration
        return sorted(batch.tolist())

    def state_dict(self) -> dict[str, int]:
        return self._sampler._state_at(*self._place())

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self._sampler.load_state_dict(state)
        self._progress = None

    def _begin(self) -> Progress:
        sampler = self._sampler
        epoch, start = sampler._next_start()
        self._batches = [step[sampler.rank] for step in sampler._plan(epoch)[start:]]
        self._progress = sampler._progress = Progress.begin(epoch, start)
        sampler._used = True
        return self._progress

    def _place(self) -> tuple[int, int]:
        """The epoch and the position of the next batch."""
        progress = self._progress
        if progress is None:
            return self._sampler._next_start()
        if progress.asked_past_end:
            return progress.epoch + 1, 0
        return progress.epoch, progress.start + progress.drawn

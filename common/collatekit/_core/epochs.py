"""What the batch samplers share: epochs of one length, ranks, and resuming."""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import Sampler

from .grouping import Groups, split_until
from .sizes import check_integer

# A saved position is a place in a plan, so a change to the grouping needs a new version.
STATE_VERSION = 2  # 1 has the same plans, and no checksum of the plan


class EpochSampler(Sampler[list[int]]):
    """Every rank works out the same groups for an epoch, and takes its share of them."""

    _sizes: np.ndarray  # [k, N]
    _total: int  # batches in an epoch, over all ranks
    _swaps_ranks = True  # whether a step's batches go to the ranks at random
    _checksum = (-1, 0)  # the epoch that was planned last, and the checksum of its plan

    def __init__(self, shuffle: bool, seed: int, rank: int, world_size: int) -> None:
        check_integer("seed", seed, -math.inf)
        check_integer("world_size", world_size, 1)
        check_integer("rank", rank, 0)
        if rank >= world_size:
            raise ValueError(f"rank must be below world_size={world_size}, not {rank}.")
        self.shuffle, self.seed, self.rank, self.world_size = shuffle, int(seed), rank, world_size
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
    def sampler(self) -> "EpochSampler":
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
        raise ValueError(
            f"{samples} samples in {counts[-1]} batches can't be split so that "
            f"world_size={self.world_size} ranks take the same number of steps. {fix}"
        )

    def _plan(self, epoch: int) -> Groups:
        """This rank's batches."""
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
        return [groups[index] for index in steps[:, self.rank]]

"""`PackBatchSampler`: batches whose lengths add up to a budget, for `Pack`."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from ._core.binning import best_fit
from ._core.epochs import EpochSampler
from ._core.grouping import Groups
from ._core.sizes import as_columns, check_budget, check_within

# Small data has few equal lengths to swap, so lengths that are this close swap places too.
# An epoch takes the most noise that costs it no extra row.
_NOISES = (0.1, 0.03, 0.0)


class PackBatchSampler(EpochSampler):
    """Yield lists of indices whose lengths add up to nearly a budget, to be joined by `Pack`.

    The longest samples go first, each into the fullest batch that has room. Batches hold different
    numbers of samples, so divide a summed loss by `mean_batch_size`. Epochs, `len()` and resuming
    are as for `BucketBatchSampler`.

    Args:
        lengths: Each sample's length, as [N] whole numbers.
        budget: The most that a batch's lengths may add up to. A longer sample is an error, since
            nothing is cut or split.
        shuffle: Whether the batches and their order change with the epoch. Samples of nearly
            equal length then swap places, as far as that takes no extra batch.
        seed: The seed of the shuffling. All ranks need the same one.
        rank: Which share of the batches this process takes. Inside a process group, this and
            `world_size` must be given.
        world_size: The number of processes, which all take the same number of steps.

    >>> list(PackBatchSampler([6, 5, 3, 2], budget=8, shuffle=False))
    [[0, 3], [1, 2]]
    """

    def __init__(
        self,
        lengths: Any,
        *,
        budget: int,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        check_budget(budget)
        super().__init__(shuffle, seed, rank, world_size)
        sizes = as_columns(lengths)
        if len(sizes) > 1 or (sizes % 1).any():
            raise ValueError(
                "lengths must be one whole number per sample, as in [len(x) for x in data]. For "
                "images, give height * width, and for seconds of audio, the number of frames."
            )
        self._sizes, self._budget = sizes.astype(np.int64), int(budget)
        check_within(budget, self._sizes)
        self._lengths, self._counts = np.unique(self._sizes, return_counts=True)
        rows = best_fit(self._lengths[::-1], self._counts[::-1], self._budget)
        fix = "Use fewer ranks, or a larger budget."
        self._total = self._even_total([rows.max(initial=-1) + 1], len(rows), fix)

    def _settings(self) -> Sequence[Any]:
        return (self.seed, self.shuffle, self._total, self.world_size, self._budget)

    def _groups(self, rng: np.random.Generator) -> Groups:
        for noise in _NOISES if self.shuffle else _NOISES[-1:]:
            keys = self._lengths * rng.uniform(1 - noise, 1 + noise, len(self._lengths))
            order = np.argsort(-keys, kind="stable")
            rows = best_fit(self._lengths[order], self._counts[order], self._budget)
            if rows.max() < self._total:
                break
        # Each length's places in the rows go to its samples at random.
        samples = rng.permutation(len(rows)) if self.shuffle else np.arange(len(rows))
        turns = order.argsort()[self._lengths.searchsorted(self._sizes[0, samples])]
        samples = samples[turns.argsort(kind="stable")][rows.argsort(kind="stable")]
        ends = np.bincount(rows).cumsum().tolist()
        return [samples[start:end] for start, end in pairwise([0, *ends])]

    def _costs(self, members: np.ndarray, counts: np.ndarray) -> np.ndarray:
        return np.add.reduceat(members[0], counts.cumsum() - counts)

"""Whether a batch's scalar is a sum, or a weighted mean, of what its samples give alone.

The weights, such as token counts, are unknown. They are fitted to batches of other mixtures, of
which there are more than weights, so a scalar of any other kind fits none.
"""

import math
from collections.abc import Sequence

import numpy as np


def probes(order: Sequence[int]) -> list[list[int]]:
    """All samples; each twice; and each beside the next one, and beside two of it."""
    mixtures = [list(order)]
    for first, second in zip(order, [*order[1:], order[0]], strict=True):
        mixtures += [[first, first], [first, second], [second, second, first]]
    # In the samples' own order, should the model need them sorted. The reverse is tried apart.
    return [sorted(mixture, key=list(order).index) for mixture in mixtures]


def weigh(
    order: Sequence[int],
    alone: list[float],
    mixtures: list[list[int]],
    seen: list[float],
) -> tuple[list[float], float]:
    """The weights that fit best, and their relative error. `alone` is in this `order`."""
    own, batched = np.array(alone), np.array(seen)
    if not (np.isfinite(own).all() and np.isfinite(batched).all()):
        return [1.0] * len(own), math.inf
    counts = np.array([[mixture.count(i) for i in order] for mixture in mixtures])  # [probes, N]
    scale = max(np.abs(own).max(), np.abs(batched).max()) or 1

    def error(weights: np.ndarray, is_mean: bool) -> float:
        with np.errstate(all="ignore"):
            total = counts @ (weights * own) / (counts @ weights if is_mean else 1)
        return float(np.nan_to_num(np.abs(total - batched), nan=math.inf).max() / scale)

    ones = np.ones(len(own))
    # In a mean, the weighted distances from the samples' own values add up to nothing.
    fitted = np.abs(np.linalg.svd(counts * (own - batched[:, None]))[2][-1])
    options = [(ones, error(ones, False))]
    options += [(weights / weights.sum(), error(weights, True)) for weights in (fitted, ones)]
    weights, least = min(options, key=lambda option: option[1])
    return weights.tolist(), least

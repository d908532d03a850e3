"""Cut a set of sizes into groups of similar size. Pure NumPy; the sampler adds epochs and ranks."""

import heapq
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Cost = Callable[[Sequence[float]], float]
Groups = list[np.ndarray]

_MAX_JITTER = 1.25  # a sample never passes for one that is more than this much larger or smaller


@dataclass(frozen=True)
class Capacity:
    """How many samples a batch may hold, given its largest size in each dim."""

    max_samples: int | None
    budget: float | None
    cost: Cost

    def __call__(self, largest: Sequence[float]) -> int:
        if self.budget is None:
            return self.max_samples or 1
        count = max(1, int(self.budget // (self.cost(largest) or 1)))
        return min(count, self.max_samples or count)


def jitter(sizes: np.ndarray, reach: float, rng: np.random.Generator) -> np.ndarray:
    """Sort keys [k, N]: each size swapped for one up to `reach` places away in sorted order.

    Measured in places, the noise mixes neighbouring batches however dense the sizes are.
    """
    keys = np.empty(sizes.shape)
    places = np.arange(sizes.shape[1])
    for key, size in zip(keys, sizes, strict=True):
        order = rng.permutation(len(size))  # so that ties fall differently each time
        order = order[size[order].argsort(kind="stable")]
        ranked = size[order].astype(float)
        moved = np.interp(places + rng.uniform(-reach, reach, len(size)), places, ranked)
        key[order] = moved.clip(ranked / _MAX_JITTER, ranked * _MAX_JITTER)
        key += rng.random(len(size)) * 1e-6 * (ranked[-1] or 1) / len(size)
    return keys


def group(
    sizes: np.ndarray, keys: np.ndarray, capacity: Capacity, rng: np.random.Generator | None
) -> Groups:
    """Groups of column numbers of `sizes` [k, N], each within `capacity` and close in `keys`."""
    if sizes.shape[1] == 0:
        return []
    if len(sizes) == 1 and capacity.budget is not None:
        return _fill_in_order(sizes[0], keys[0], capacity)
    return _split_like_kd_tree(sizes, keys, capacity, rng)


def _fill_in_order(sizes: np.ndarray, keys: np.ndarray, capacity: Capacity) -> Groups:
    """In one dim, filling batches from the largest sample down takes the fewest batches."""
    order = keys.argsort(kind="stable")[::-1]
    ranked, groups, start = sizes[order], [], 0
    while start < len(order):
        count = capacity((ranked[start].item(),))
        count = min(count, capacity((ranked[start : start + count].max().item(),)))  # jittered
        count = _first_of_two(len(order) - start, count)
        groups.append(order[start : start + count])
        start += count
    return groups


def _split_like_kd_tree(
    sizes: np.ndarray, keys: np.ndarray, capacity: Capacity, rng: np.random.Generator | None
) -> Groups:
    groups, cells = [], [np.arange(sizes.shape[1])]
    while cells:
        cell = cells.pop()
        if capacity.budget is None and len(cell) <= capacity(()):
            groups.append(cell)
            continue
        own = sizes.take(cell, axis=1)
        largest = own.max(1).tolist()
        count = capacity(tuple(largest))
        if len(cell) <= count:
            groups.append(cell)
            continue
        # The widest dim is the one whose padding costs the most.
        means = (own.sum(1) / len(cell)).tolist()
        costs = [capacity.cost((*largest[:d], m, *largest[d + 1 :])) for d, m in enumerate(means)]
        cut = _cut(len(cell), count, rng)
        lower = _smallest(keys[costs.index(min(costs))].take(cell), cut)
        cells += [cell[lower], cell[~lower]]
    return groups


def _smallest(keys: np.ndarray, count: int) -> np.ndarray:
    """A mask of the `count` smallest keys, the first of equals first.

    Not argpartition: it breaks ties differently on different CPUs, and all ranks must agree.
    """
    pivot = np.partition(keys, count)[count]
    chosen = keys < pivot
    if missing := count - np.count_nonzero(chosen):
        chosen[np.flatnonzero(keys == pivot)[:missing]] = True
    return chosen


def _cut(samples: int, count: int, rng: np.random.Generator | None) -> int:
    """Where to split a cell so that its batches of `count` stay full: near the middle."""
    if samples <= 2 * count:
        cut = _first_of_two(samples, count)
    else:
        full = samples // count
        share = 0.5 if rng is None else 0.4 + 0.2 * rng.random()
        cut = min(max(round(full * share), 1), full - 1) * count
    return samples - cut if rng is not None and rng.random() < 0.5 else cut


def _first_of_two(samples: int, count: int) -> int:
    """A full batch, unless that would leave one sample alone, which BatchNorm can't train on."""
    return (samples + 1) // 2 if samples == count + 1 and count > 2 else count


def split_until(groups: Groups, total: int) -> Groups:
    """Halve the groups with the most samples until there are `total`."""
    groups = list(groups)
    if len(groups) < total:
        heap = [(-len(members), index) for index, members in enumerate(groups)]
        heapq.heapify(heap)
        while len(groups) < total:
            _, index = heapq.heappop(heap)
            groups[index], half = np.array_split(groups[index], 2)
            groups.append(half)
            heapq.heappush(heap, (-len(groups[index]), index))
            heapq.heappush(heap, (-len(half), len(groups) - 1))
    return groups

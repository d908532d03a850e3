"""A few padded shapes: fit them to the data, and choose among them."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from .errors import Place

Shapes = tuple[tuple[int, ...], ...]

_CANDIDATES = 16384  # shapes that a fit chooses from


def as_shapes(shapes: Any, dims: int) -> Shapes:
    """Cheapest first. The sampler and `Pad` must break ties alike, so both sort here."""
    try:
        rows = {tuple(map(operator.index, np.atleast_1d(shape))) for shape in shapes}
    except TypeError:
        rows = set()
    if not rows or any(len(row) != dims or min(row) < 0 for row in rows):
        raise Place().error(
            f"shapes={shapes!r} is no list of padded sizes.",
            f"give {dims} whole number(s) for each shape, as a sampler's .shapes has them.",
        )
    return tuple(sorted(rows, key=lambda row: (math.prod(row), row)))


def cheapest(shapes: Shapes, sizes: np.ndarray, name: Callable[[int], str], path: Any = ()) -> Any:
    """[N], the number of the first shape that holds each of `sizes` [k, N]."""
    chosen = np.full(sizes.shape[1], -1)
    for number, shape in reversed(list(enumerate(shapes))):
        chosen[np.less_equal(sizes.T, shape).all(1)] = number
    for index in np.flatnonzero(chosen < 0)[:1].tolist():
        raise Place(path).error(
            f"{name(index)} has size {sizes[:, index].tolist()}, which fits none of the shapes. "
            f"The largest is {list(shapes[-1])}.",
            "fit the shapes to all of the data, with BucketBatchSampler(sizes, shapes=8), and take "
            "the batches from a sampler with those shapes.",
        )
    return chosen


def fit_shapes(sizes: np.ndarray, count: int) -> Shapes:
    """At most `count` shapes that hold all of `sizes` [k, N] with little padding.

    Each shape in turn moves to where it saves the most, until none can do better.
    """
    steps = int(_CANDIDATES ** (1 / len(sizes)))
    quantiles = np.linspace(1, 0, max(steps, 1))
    grid = [np.unique(np.quantile(np.unique(row), quantiles, method="higher")) for row in sizes]
    samples = np.zeros([len(values) for values in grid])
    np.add.at(samples, tuple(map(np.searchsorted, grid, sizes)), 1)
    areas: Any = math.prod(np.ix_(*(values.astype(float) for values in grid)))
    unheld = 2 * areas.max() * samples.sum() + 1  # one such sample outweighs any padding

    def best_beside(others: list[Any]) -> Any:
        paid = np.full(areas.shape, unheld)
        for cell in others:
            held = paid[tuple(slice(index + 1) for index in cell)]
            np.minimum(held, areas[cell], out=held)
        savings = np.zeros(areas.shape)
        for price in np.unique(paid):
            within = samples * (paid == price)
            for dim in range(len(grid)):
                within = within.cumsum(dim)
            savings += within * (price - areas).clip(min=0)
        return np.unravel_index(savings.argmax(), areas.shape)

    cells: list[Any] = []
    while len(cells) < min(count, int(np.count_nonzero(samples))):
        cells.append(best_beside(cells))
    for _ in range(30):
        before = list(cells)
        for index in range(len(cells)):
            cells[index] = best_beside(cells[:index] + cells[index + 1 :])
        if cells == before:
            break
    shapes = as_shapes([list(map(np.take, grid, cell)) for cell in cells], len(sizes))
    return tuple(shapes[number] for number in np.unique(cheapest(shapes, sizes, str)))

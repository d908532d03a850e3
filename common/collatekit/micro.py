"""`MicroBatches`: less padding, with every training step left as it was."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ._core.errors import CollateError
from ._core.grouping import Capacity, Cost, group
from ._core.sizes import as_columns, check_budget, check_within


class MicroBatches:
    """A `collate_fn` that splits a batch into a list of collated parts of similar size.

    In each part, `len(part) * cost(largest size_of(sample) in each dim)` stays within `budget`.
    Call `backward` on each part's summed loss, and the gradients add up to the whole batch's.

    >>> from collatekit import Pad
    >>> parts = MicroBatches(Pad(), len, budget=4)([[1], [2, 2, 2, 2], [3, 3]])
    >>> [part.data.tolist() for part in parts]
    [[[2, 2, 2, 2]], [[1, 0], [3, 3]]]
    """

    def __init__(
        self,
        collate: Callable[[list[Any]], Any],
        size_of: Callable[[Any], Any],
        *,
        budget: float,
        cost: Cost = math.prod,
    ) -> None:
        check_budget(budget)
        self.collate, self.size_of, self.budget, self.cost = collate, size_of, budget, cost

    def __call__(self, samples: Sequence[Any]) -> list[Any]:
        sizes = as_columns([self.size_of(sample) for sample in samples])
        check_within(self.budget, sizes, self.cost)
        parts = []
        for members in group(sizes, sizes, Capacity(None, self.budget, self.cost), rng=None):
            positions = sorted(members.tolist())
            try:
                parts.append(self.collate([samples[position] for position in positions]))
            except CollateError as error:
                where = f"In the part that holds samples {positions}, counted from 0 again"
                raise CollateError(f"{where}: {error}") from None
        return parts

"""`MicroBatches`: less padding, with every training step left as it was."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from ._core.errors import CollateError
from ._core.grouping import Capacity, Cost, Groups, group, split_until
from ._core.ranks import process_count
from ._core.sizes import as_columns, check_budget, check_integer, check_within

_BISECTIONS = 10  # which find a budget to a thousandth of the whole batch's cost


class MicroBatches:
    """A `collate_fn` that splits a batch into a list of collated parts of similar size.

    Call `backward` on each part's summed loss, and the gradients add up to the whole batch's.
    That holds for a model that treats its samples apart. BatchNorm, or a loss that compares
    samples, would see one part at a time.

    Args:
        collate: The collate function for each part.
        size_of: A function from a sample to its size, which is a number or a tuple of them.
        budget: The most that `len(part) * cost(largest size in each dim)` may be. A sample over
            the budget is an error, and so is a batch that needs more than `parts` parts. Give
            this, a number of `parts`, or both.
        cost: A function from a tuple of sizes to one sample's cost. The default is their product.
        parts: The number of parts, so that all ranks make equally many backward passes. A batch
            of fewer samples gets a part for each. Without it there are as many as the budget
            needs, which is refused inside a process group. "any" allows that there too, for a
            loop that runs all parts but the last inside `model.no_sync()`.

    >>> from collatekit import Pad
    >>> parts = MicroBatches(Pad(), len, budget=4)([[1], [2, 2, 2, 2], [3, 3]])
    >>> [part.data.tolist() for part in parts]
    [[[2, 2, 2, 2]], [[1, 0], [3, 3]]]
    """

    parts: int | Literal["any"] | None = "any"  # for one that was pickled without it

    def __init__(
        self,
        collate: Callable[[list[Any]], Any],
        size_of: Callable[[Any], Any],
        *,
        budget: float | None = None,
        cost: Cost = math.prod,
        parts: int | Literal["any"] | None = None,
    ) -> None:
        if parts not in (None, "any"):
            check_integer("parts", parts, 1)
        elif budget is None:
            raise ValueError("MicroBatches needs a budget, a number of parts, or both.")
        if budget is not None:
            check_budget(budget)
        self.collate, self.size_of, self.budget, self.cost = collate, size_of, budget, cost
        self.parts = parts
        self._require_parts_among_ranks()

    def __call__(self, samples: Sequence[Any]) -> list[Any]:
        """Return a list of collated parts, which together hold each of the `samples` once."""
        self._require_parts_among_ranks()  # the group may have formed since this was made
        sizes = as_columns([self.size_of(sample) for sample in samples])
        check_within(self.budget, sizes, self.cost)
        if self.parts is None or self.parts == "any":
            groups = self._within(self.budget, sizes)
        else:
            groups = self._exactly(min(self.parts, len(samples)), sizes)
        parts = []
        for members in groups:
            positions = sorted(members.tolist())
            try:
                parts.append(self.collate([samples[position] for position in positions]))
            except CollateError as error:
                where = f"In the part that holds samples {positions}, counted from 0 again"
                raise CollateError(f"{where}: {error}") from None
        return parts

    def _within(self, budget: float | None, sizes: np.ndarray) -> Groups:
        return group(sizes, sizes, Capacity(None, budget, self.cost), rng=None)

    def _exactly(self, count: int, sizes: np.ndarray) -> Groups:
        """`count` groups, under about the smallest budget that needs no more of them."""
        if count == 0:
            return []
        samples = sizes.shape[1]
        whole = samples * self.cost(tuple(sizes.max(1).tolist()))
        if self.budget is None or whole <= self.budget:
            enough, groups = whole, [np.arange(samples)]
        else:
            enough, groups = self.budget, self._within(self.budget, sizes)
        if len(groups) > count:
            raise CollateError(
                f"This batch of {samples} samples needs {len(groups)} parts to stay within "
                f"budget={self.budget}, and parts={count}.\n"
                "Fix: raise parts or the budget, or lower the loader's batch_size."
            )
        too_little = 0.0
        for _ in range(_BISECTIONS):
            budget = (too_little + enough) / 2
            tried = self._within(budget, sizes)
            if len(tried) <= count:
                enough, groups = budget, tried
            else:
                too_little = budget
        return split_until(groups, count)

    def _require_parts_among_ranks(self) -> None:
        if self.parts is None and (count := process_count()) > 1:
            raise ValueError(
                f"MicroBatches needs parts= in a group of {count} processes. A budget alone gives "
                "the ranks different numbers of parts, and DistributedDataParallel would then "
                "average gradients of different steps, or hang.\n"
                "Fix: pass a number, such as parts=4, and give all ranks equally many samples, as "
                "DistributedSampler does. If your loop exchanges gradients once a step, as with "
                'no_sync() around all parts but the last, pass parts="any".'
            )

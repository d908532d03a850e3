"""What a size means when it is used as a number and has the batch size in it, as `numel()` has.

The model is told B times each sample's own size, which suits a reshape. As a number, it has to
become the real positions of all samples, unless B has been divided out again.
"""

import math
from typing import Any

from .axes import batch_total
from .extent import Extent, each, for_all
from .table import UnsupportedOperation


def is_for_the_batch(count: Extent, meets_samples: bool = False) -> bool:
    """Not `x.numel() / x.size(0)`. Nor `x.numel() / len(x)`, if each sample is divided by it."""
    if count.uniform or not count.counts_batch:
        return False
    return not _agree(count, count.alone(divisors_too=meets_samples))


def in_the_batch(count: Any) -> Any:
    """The one number that `count` is for the whole batch."""
    alone, batch_size = count.alone(divisors_too=False), len(count.values)
    if _agree(count, alone * batch_size):
        return batch_total(count)
    if _agree(count, alone / batch_size):  # as in 1 / x.numel()
        return 1 / batch_total(1 / count)
    raise UnsupportedOperation(
        "uses a number that is worked out from the size of the whole batch, and isn't a multiple "
        "of it. Count with a tensor instead, as in torch.ones_like(x).sum()"
    )


def _agree(first: Extent, second: Extent) -> bool:
    return for_all(each(math.isclose, first, second))

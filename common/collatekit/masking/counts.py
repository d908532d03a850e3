"""What a size means when it is used as a number and has the batch size in it, as `numel()` has.

The model is told B times each sample's own size, which suits a reshape. As a number, it has to
become the real positions of all samples, unless B has been divided out again.
"""

import math
from typing import Any

from torch import Tensor

from .axes import batch_total
from .extent import Extent, each, for_all
from .symbolic_sizes import widest_float
from .table import UnsupportedOperation


def counts_whole_batch(count: Extent, meets_samples: bool = False) -> bool:
    """Not `x.numel() / x.size(0)`. Nor `x.numel() / len(x)`, if each sample is divided by it."""
    if count.uniform or not count.counts_batch:
        return False
    return not _agree(count, count.alone(divisors_too=meets_samples))


def whole_batch_count(count: Any, meets_samples: bool = False) -> Any:
    """The one number that `count` is for the whole batch."""
    alone, batch_size = count.alone(divisors_too=False), len(count.values)
    if _agree(count, alone * batch_size):
        total = batch_total(count)
        return total.to(widest_float()) if isinstance(total, Tensor) else total
    if meets_samples:  # as in x / x.numel() ** 0.5
        raise UnsupportedOperation(
            "scales each sample by a number that counts the whole batch. For a sample's own count, "
            "use x.shape[1:].numel()"
        )
    function, operands = count.formula  # as in 1 / x.numel(), or x.numel() - 1
    return function(*map(as_one_number, operands))


def as_one_number(number: Any) -> Any:
    if type(number) is not Extent:
        return number
    return whole_batch_count(number) if counts_whole_batch(number) else number.single()


def _agree(first: Extent, second: Extent) -> bool:
    return for_all(each(math.isclose, first, second))

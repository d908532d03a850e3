"""What a size means when it has the batch size in it and is used as a number, as `x.numel()` is.

The model is told B times each sample's own size, since that suits a reshape. But a loss that
divides by it needs the real positions of all samples. For the lengths 6 and 2:

    the model writes          it holds        as a number, it means
    x.numel()                 Extent[12, 4]   8, for the whole batch
    1 / x.numel()                             1 / 8
    x.numel() / x.size(0)     Extent[6, 2]    each sample's own, since B is divided out again

`meets_samples` says that the number is combined with a tensor that still has its batch dim.
"""

import math
from typing import Any

from torch import Tensor

from .axes import batch_total
from .extent import Extent, each, for_all
from .forward_pass import current_pass
from .symbolic_sizes import is_tracing, widest_float
from .table import UnsupportedOperation
from .torch_private import function_mode_is_on


def counts_whole_batch(count: Extent, meets_samples: bool = False) -> bool:
    """Whether B is still in `count`, so that a sample alone would have another number.

    `len(x)` is a bare int. It is taken for B, as in `x.numel() / len(x)`, only if `meets_samples`.
    """
    if count.uniform or not count.counts_batch:
        return False
    return not _are_close(count, count.alone(divisors_too=meets_samples))


def whole_batch_count(count: Extent, meets_samples: bool = False) -> float | Tensor:
    """The one number that `count` is for the whole batch. In a traced graph it is a tensor."""
    batch_size = len(count.values)
    if _are_close(count, count.alone(divisors_too=False) * batch_size):
        total = batch_total(count)
        return total.to(widest_float()) if isinstance(total, Tensor) else total

    # It is a function of a count, such as 1 / x.numel(), x.numel() - 1 or x.numel() ** 0.5.
    if meets_samples:
        raise UnsupportedOperation(
            "scales each sample by a number that counts the whole batch. For a sample's own count, "
            "use x.shape[1:].numel()"
        )
    function, operands = count.formula
    return function(*map(as_one_number, operands))


def as_one_number(number: Any) -> Any:
    """A size as a plain number. That is refused if it differs by sample and is no count."""
    if type(number) is not Extent:
        return number
    if counts_whole_batch(number):
        return whole_batch_count(number)
    return number.single()


def _as_float(size: Extent) -> float:
    """`float(size)`. A count of the whole batch is then followed as a total is after `.item()`."""
    if is_tracing() or not (function_mode_is_on() and counts_whole_batch(size)):
        return float(size.single())
    notes, count = current_pass(), float(as_one_number(size))
    notes.has_read_a_total = True
    return count + (notes.perturbation or 0) * (1 + abs(count))


Extent.__float__ = _as_float  # type: ignore[attr-defined]


def _are_close(first: Extent, second: Extent) -> bool:
    return for_all(each(math.isclose, first, second))

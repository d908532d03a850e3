"""BatchNorm in training mixes samples by design, which would hide every leak behind it.

So all runs use the statistics of the first. Whether padding enters them is judged apart.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

REDUCTIONS = {"sum", "mean", "var", "std"}  # from which a hand-written one has its statistics
_FEWEST_ROWS = 16  # for a variance. Two copies of one pooled sample have none.


def is_batch_norm(module: nn.Module) -> bool:
    has_statistics = getattr(module, "running_mean", None) is not None
    return has_statistics or any("BatchNorm" in cls.__name__ for cls in type(module).__mro__)


def rows_of(x: Tensor) -> Tensor:
    return x.detach().transpose(0, 1).flatten(1)  # [C, everything else]


def statistics_of(x: Tensor) -> tuple[Tensor, Tensor]:
    """A mean and a variance for each channel that keep the values at their usual scale."""
    rows = rows_of(x)
    if rows.shape[1] >= _FEWEST_ROWS:
        return rows.mean(1), rows.var(1, correction=0)
    return rows.new_zeros(len(rows)), rows.square().mean().expand(len(rows)).clone()


def with_statistics(x: Tensor, statistics: tuple[Tensor, Tensor] | None, options: Any) -> Tensor:
    """`F.batch_norm` with these statistics, or with a mean of 0 and a variance of 1."""
    if statistics is None or len(statistics[0]) != x.shape[1]:
        ones = torch.ones(int(x.shape[1]), dtype=x.dtype, device=x.device)
        statistics = 0 * ones, ones
    return F.batch_norm(x, *statistics, **options | {"training": False})

"""The limits that the flags put on a batch, and predictions made by several processes."""

import heapq
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import nn
from torch.utils.data import DataLoader

from collatekit import BucketBatchSampler
from collatekit.inference import by_index

from . import ranks
from .args import TrainArgs
from .loop import Parts, set_epoch

Cost = Callable[[Sequence[float]], float]

OUTLIER = 8  # times the usual size


def budget(args: TrainArgs, sizes: Sequence[Any], cost: Cost = math.prod) -> int | None:
    """--budget. Without it, a limit that keeps a sample far larger than the rest apart, if any."""
    costs = _costs(sizes, cost)
    usual = _usual_cost(costs, args.batch_size)
    if not args.batch_size or max(costs, default=0) <= OUTLIER * usual:
        return args.budget
    limit = math.ceil(2 * args.batch_size * usual)
    # The sampler would warn about a budget that the user didn't give.
    warnings.filterwarnings("ignore", message=f".* budget={limit} ")
    return limit


def rank_and_world_size(training: bool) -> tuple[int, int]:
    """For a sampler. Under torchrun, `predict` shares out the batches of an evaluation itself."""
    return (ranks.rank(), ranks.count()) if training else (0, 1)


def batch_sampler(
    args: TrainArgs,
    sizes: Sequence[Any],
    training: bool,
    cost: Cost = math.prod,
    shapes: int | None = None,
) -> BucketBatchSampler:
    """The sampler of a `fixed.py`, for its strategies. With --no-bucket, it trains at random."""
    limit = budget(args, sizes, cost)
    if args.no_bucket and training:
        # Samples of equal size are grouped at random, so give all but the outliers one size.
        costs = _costs(sizes, cost)
        usual = _usual_cost(costs, args.batch_size)
        sizes = [own if own > OUTLIER * usual else 1 for own in costs]
    rank, world_size = rank_and_world_size(training)
    return BucketBatchSampler(
        sizes,
        batch_size=args.batch_size,
        budget=limit,
        cost=cost,
        shuffle=training,
        seed=args.seed,
        shapes=shapes,
        rank=rank,
        world_size=world_size,
    )


def predict(model: nn.Module, loader: Any, forward: Callable[[Any, Any], Any]) -> list[Any]:
    """Each sample's result, in the dataset's order. Under torchrun, the ranks share the work."""
    set_epoch(loader, 0)  # so that every call has the same batches
    batches = ranks.gather([list(indices) for indices in loader.batch_sampler])[0]
    left_out = set(range(len(loader.dataset))).difference(*batches)  # as by drop_last
    batches += [[index] for index in sorted(left_out)]
    own_share = DataLoader(
        loader.dataset,
        batch_sampler=batches[ranks.rank() :: ranks.count()],
        collate_fn=loader.collate_fn,
        num_workers=loader.num_workers,
    )
    shares = ranks.gather(list(by_index(model, own_share, forward)))
    results = dict(pair for share in shares for pair in share)
    return [results[index] for index in range(len(loader.dataset))]


def ordinary_batch(loader: Any) -> Any:
    """A training batch to look at: the last of the first epoch, since the first is the largest."""
    set_epoch(loader, 0)
    *_, indices = loader.batch_sampler
    batch = loader.collate_fn([loader.dataset[index] for index in indices])
    return batch[0] if isinstance(batch, Parts) else batch


def _costs(sizes: Sequence[Any], cost: Cost) -> list[float]:
    return [cost(np.atleast_1d(size).tolist()) for size in sizes]


def _usual_cost(costs: list[float], batch_size: int | None) -> float:
    """The size that a whole batch of samples reaches, or half of a small data set."""
    largest = heapq.nlargest(min(batch_size or 1, len(costs) // 2 + 1), costs)
    return max([1, *largest[-1:]])

"""The samplers that the flags ask for, and results put back in the order given."""

import heapq
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from torch import nn

from collatekit import BucketBatchSampler
from collatekit.inference import by_index

from . import ranks
from .args import TrainArgs
from .errors import UserError

Result = TypeVar("Result")

OUTLIER = 8  # times the usual size


def batch_sampler(
    args: TrainArgs,
    sizes: Sequence[Any],
    training: bool,
    cost: Callable[[Sequence[float]], float] = math.prod,
    shapes: int | None = None,
) -> Iterable[list[int]]:
    """This rank's batches. A sample far larger than the rest shares its batch with few or none."""
    rank, world_size = (ranks.rank(), ranks.count()) if training else (0, 1)
    costs = [cost(np.atleast_1d(size).tolist()) for size in sizes]
    # The size that a whole batch of samples reaches, or half of a small data set.
    full = heapq.nlargest(min(args.batch_size or 1, len(costs) // 2 + 1), costs)[-1:]
    usual, budget = max([1, *full]), args.budget
    if args.batch_size and max(costs, default=0) > OUTLIER * usual:
        budget = math.ceil(2 * args.batch_size * usual)
    if args.no_bucket:  # equal sizes are grouped at random
        sizes = [own if own > OUTLIER * usual else 1 for own in costs]
    try:
        with warnings.catch_warnings():
            if not args.budget:  # its warning speaks of a budget that the user didn't give
                warnings.simplefilter("ignore")
            sampler = BucketBatchSampler(
                sizes,
                batch_size=args.batch_size,
                budget=budget,
                cost=cost,
                shuffle=training,
                seed=args.seed,
                shapes=shapes,
                rank=rank,
                world_size=world_size,
            )
    except ValueError:
        raise too_few_for_ranks(len(sizes)) from None
    return sampler if training else share_out(sampler)


def share_out(batches: Iterable[list[int]]) -> list[list[int]]:
    """For evaluation, where ranks don't wait for each other and so needn't take equal steps."""
    return list(batches)[ranks.rank() :: ranks.count()]


def too_few_for_ranks(samples: int) -> UserError:
    return UserError(
        f"{samples} training samples can't be split so that {ranks.count()} processes take the "
        "same number of steps. Use fewer processes, or a larger --batch-size or --budget."
    )


def predict(model: nn.Module, loader: Any, forward: Callable[[Any, Any], Any]) -> list[Any]:
    """`collatekit.predict` for a loader that has this rank's share, joined with the others'."""
    shares = ranks.gather(list(by_index(model, loader, forward)))
    results = dict(pair for share in shares for pair in share)
    return [results[index] for index in range(len(loader.dataset))]


def per_sample(model: nn.Module, loader: Any, run: Callable[[Any], list[Result]]) -> list[Result]:
    """`predict`, for a function that knows the model."""
    return predict(model, loader, lambda _, batch: run(batch))


def ordinary_batch(loader: Any) -> Any:
    """A training batch to look at: the last of the first epoch, since the first is the largest."""
    loader.batch_sampler.set_epoch(0)
    *_, indices = loader.batch_sampler
    return loader.collate_fn([loader.dataset[index] for index in indices])

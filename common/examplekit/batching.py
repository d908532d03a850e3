"""The samplers that the flags ask for, and predictions put back in the order given."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from collatekit import BucketBatchSampler

from .args import TrainArgs

Result = TypeVar("Result")


def batch_sampler(
    args: TrainArgs,
    sizes: Sequence[Any],
    shuffle: bool,
    cost: Callable[[Sequence[float]], float] = math.prod,
) -> BucketBatchSampler:
    return BucketBatchSampler(
        [1] * len(sizes) if args.no_bucket else sizes,  # equal sizes are grouped at random
        batch_size=args.batch_size,
        budget=args.budget,
        cost=cost,
        shuffle=shuffle,
        seed=args.seed,
    )


def in_given_order(batches: Iterable[list[int]], results: Iterable[Result]) -> list[Result]:
    """Undo the sampler's grouping: `results` came in the order of the indices in `batches`."""
    by_index = dict(zip((index for batch in batches for index in batch), results, strict=True))
    return [by_index[index] for index in range(len(by_index))]

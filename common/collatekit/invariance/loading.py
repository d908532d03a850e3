"""Take a few samples from a `DataLoader`, and leave it, its sampler and its dataset as they are."""

import copy
import random
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from ..leaks.samples import MOST_READ, indices_to_read, sample_at, shapes_in
from .batches import size_of

MOST_KEPT = 4
_GENERATORS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_PASS_SAMPLES = "Fix: pass a list of a few samples and the collate function in place of the loader."


def samples_of(loader: DataLoader[Any]) -> list[Any]:
    """Of different sizes, if there are any, and the largest first."""
    read = [sample for sample in _read(loader) if sample is not None]
    distinct = list({repr(shapes_in(sample)): sample for sample in read}.values())
    if len(distinct) < 2:
        return read[:MOST_KEPT]
    distinct.sort(key=size_of, reverse=True)
    places = np.linspace(0, len(distinct) - 1, min(MOST_KEPT, len(distinct)))
    return [distinct[round(place)] for place in places]


def _read(loader: DataLoader[Any]) -> list[Any]:
    dataset: Any = loader.dataset
    if loader.batch_sampler is None:
        return _read_from_batches(dataset)
    if isinstance(dataset, IterableDataset):
        return list(islice(_with_own_state(dataset), MOST_READ))
    return [sample_at(dataset, index) for index in indices_to_read(loader)]


def _read_from_batches(dataset: Any) -> list[Any]:
    """With `batch_size=None`, a stream such as `BucketStream` yields lists of samples."""
    if isinstance(dataset, IterableDataset):
        batches = list(islice(_with_own_state(dataset), MOST_READ))
        if all(isinstance(batch, list) for batch in batches):
            return [sample for batch in batches for sample in batch[:2]]
    raise ValueError(
        "check_invariance can't choose this loader's samples, since it has batch_size=None and "
        f"its dataset yields no lists of samples.\n{_PASS_SAMPLES}"
    )


def _with_own_state(stream: Any) -> Any:
    """A copy that shares the data, but counts its epochs and draws its random numbers apart."""
    if isinstance(stream, Iterator):
        raise ValueError(
            "check_invariance would use up samples of this loader, since its dataset reads from "
            f"a {type(stream).__name__}, which lasts one pass.\n{_PASS_SAMPLES}"
        )
    stream = copy.copy(stream)
    for name, value in vars(stream).items():
        if isinstance(value, _GENERATORS):
            vars(stream)[name] = copy.deepcopy(value)
        elif isinstance(value, IterableDataset | Iterator):
            vars(stream)[name] = _with_own_state(value)
    return stream

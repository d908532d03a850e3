"""Draw an epoch from a loader's own sampler, and see whether it fits the dataset."""

import contextlib
import copy
import numbers
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from .._core.advice.findings import Findings, Problem

EPOCHS = 5  # that a random sampler gets, to reach the end of the dataset
AS_SAMPLER = "A batch sampler goes in as batch_sampler=, not as sampler=."


def draw_epoch(loader: DataLoader[Any], found: Findings) -> list[Any]:
    """What the loader would ask of the dataset, batch by batch."""
    batched, size = loader.batch_sampler is not None, len(loader.dataset)  # type: ignore[arg-type]
    sampler: Any = loader.batch_sampler if batched else loader.sampler
    with contextlib.suppress(Exception):  # on a copy where possible, so that no epoch is used up
        sampler = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})

    def draw() -> list[Any]:
        return list(islice(sampler, 10 * size + 1000))  # it may be endless

    try:
        epoch = draw()
    except Exception as error:
        found.problems.append(Problem("", [], f"The sampler raises {error!r}."))
        return []
    indices = flat_indices(epoch)
    if not epoch:
        text = "The loader gives no batch. With drop_last, the dataset needs at least a full one."
    elif batched and not all(hasattr(batch, "__len__") for batch in epoch):
        text = "The batch_sampler yields single indices. Pass it as sampler=, with a batch_size."
    elif loader.batch_size and any(isinstance(index, list) for index in epoch[0]):
        text = f"The sampler yields lists, so each sample is a whole batch. {AS_SAMPLER}"
    elif indices and max(indices) >= size:
        text = (
            f"The sampler asks for sample {max(indices):,}, and the dataset has {size:,}. Build "
            "the sampler from this dataset."
        )
    else:
        seen = set(indices)
        for _ in range(EPOCHS - 1):
            seen.update(flat_indices(draw()) if seen and size - 1 not in seen else ())
        if seen and _misses_the_end(loader, sampler, seen, size, len(indices) // len(epoch)):
            text = (
                f"The sampler never draws a sample past {max(seen):,}, and the dataset has "
                f"{size:,}. Build it from the whole dataset, or give the loader a Subset."
            )
            found.problems.append(Problem("", [], text))
        elif indices and (len(indices), len(set(indices))) != (size, size):
            found.remark(
                f"An epoch draws {len(indices):,} samples, {len(set(indices)):,} of them "
                f"distinct, of the dataset's {size:,}."
            )
        return epoch
    found.problems.append(Problem("", [], text))
    return []


def flat_indices(drawn: Any) -> list[int]:
    """The whole numbers in it, at any depth. A dataset may take other keys too."""
    drawn = drawn.tolist() if hasattr(drawn, "tolist") else drawn
    if isinstance(drawn, list):
        return [i for part in drawn for i in ([part] if type(part) is int else flat_indices(part))]
    return [int(drawn)] if isinstance(drawn, numbers.Integral) else []


def _misses_the_end(loader: Any, sampler: Any, seen: set[int], size: int, batch_size: int) -> bool:
    if hasattr(getattr(sampler, "sampler", sampler), "indices"):  # a subset on purpose
        return False
    drops = any(getattr(owner, "drop_last", False) for owner in (loader, sampler))
    usual_gap = (max(seen) + 1) / len(seen) - 1  # that ranks or random draws leave between indices
    return size - 1 - max(seen) > 10 * usual_gap + drops * (batch_size - 1)

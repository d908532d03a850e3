"""Send a few batches through a loader's workers."""

import multiprocessing
import traceback
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._core.advice.findings import Findings
from .reading import Failure
from .sending import tensors_of, why_unpicklable

WORKER_TIMEOUT = 300  # seconds for a batch, where the loader would wait for ever


def try_workers(
    loader: DataLoader[Any], drawn: list[Any] | None, first_batches: list[Any], found: Findings
) -> bool:
    """Report what goes wrong only with workers, and return whether they could be started.

    `drawn` holds the indices of batches that work in this process, and is None for a stream.
    `first_batches` are the first two of those batches.
    """
    if not _can_start(loader, found):
        return False
    count = 2 * loader.num_workers
    try:
        batches = list(islice(_copy_of(loader, drawn), count))
    except Exception as error:
        # Left to the garbage collector, each worker would later hold the program up for 5 s.
        traceback.clear_frames(error.__traceback__)
        cause = _last_line_of_traceback(error)
        found.loader_problem(f"The loader works in this process, but not with workers: {cause}")
        return True
    if drawn is None and _starts_twice(batches) and not _starts_twice(first_batches):
        found.loader_problem(
            "Every worker yields the whole stream, so each sample comes once per worker. In "
            "__iter__, keep only the share of torch.utils.data.get_worker_info()."
        )
    return True


def _can_start(loader: DataLoader[Any], found: Findings) -> bool:
    are_forked = _start_method(loader) == "fork"
    parts = ["collate_fn", "worker_init_fn"]
    if not are_forked:  # a dataset may be large, so it is pickled only where it has to be
        parts.append("dataset")
    for part in parts:
        if reason := why_unpicklable(getattr(loader, part)):
            text = (
                f"The loader's {part} can't be pickled ({reason}), which workers need unless "
                "they are forked. Use a module-level function or class, or functools.partial."
            )
            if not are_forked:
                found.loader_problem(text)
                return False
            found.remark(f"{text} On Windows and macOS they aren't.")
    return True


def _start_method(loader: DataLoader[Any]) -> str:
    if loader.multiprocessing_context:
        return str(loader.multiprocessing_context.get_start_method())
    chosen = multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def _copy_of(loader: DataLoader[Any], drawn: list[Any] | None) -> DataLoader[Any]:
    """A loader with the same workers, which leaves the user's sampler as it is."""
    order: dict[str, Any]
    if drawn is None:
        order = {"batch_size": loader.batch_size}
    elif loader.batch_sampler is None:
        order = {"batch_size": None, "sampler": drawn[: 2 * loader.num_workers]}
    else:
        order = {"batch_sampler": drawn[: 2 * loader.num_workers]}
    return DataLoader(
        loader.dataset,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        timeout=loader.timeout or WORKER_TIMEOUT,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        **order,
    )


def _last_line_of_traceback(error: Exception) -> str:
    """torch puts the worker's traceback in the message. The cause follows its last source line."""
    last_frame = str(error).strip().rpartition("\n    ")[2]
    cause = last_frame.partition("\n")[2]
    return Failure.clip(cause or repr(error))


def _starts_twice(batches: list[Any]) -> bool:
    """Whether the first two batches hold the same."""
    if len(batches) < 2 or repr(batches[0]) != repr(batches[1]):
        return False
    return all(map(torch.equal, tensors_of(batches[0]), tensors_of(batches[1])))

"""Run a user's own loader: its sampler, its collate function, and its workers."""

import multiprocessing
import random
import traceback
from collections.abc import Callable
from itertools import combinations, islice
from typing import Any

import torch
from torch.utils.data import DataLoader

from .._core.advice.findings import Findings, Problem
from . import reading
from .reading import Failure
from .sampling import AS_SAMPLER, draw_epoch, flat_indices
from .sending import tensors_of, why_unpicklable, why_unsendable

WORKER_TIMEOUT = 300  # seconds for a batch, where the loader would wait for ever
MOST_PAIRS = 200  # of a failing batch's samples, tried to find two that fail by themselves


class Trial:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader, self.batched = loader, loader.batch_sampler is not None
        self.name = getattr(loader.collate_fn, "__name__", type(loader.collate_fn).__name__)
        self.tried, self.in_an_epoch, self.through_workers = 0, 0, 0
        self._failures: dict[str, list[tuple[list[int], str]]] = {}
        self._waiting: dict[int, Any] = {}
        self._first_batches: list[Any] = []

    def take(self, index: int, item: Any) -> None:
        """For a stream, which may be good for one pass only: each item as it is read."""
        self._waiting[index] = item
        if len(self._waiting) == (self.loader.batch_size or 1):
            self._collate_waiting()

    def run(
        self, is_stream: bool, max_samples: int | None, broken: set[int], found: Findings
    ) -> None:
        """Batches that hold a `broken` sample, which is reported already, are passed over."""
        chosen = []
        if is_stream:
            if self._waiting and not self.loader.drop_last:
                self._collate_waiting()
        else:
            epoch = draw_epoch(self.loader, found)
            self.in_an_epoch = len(epoch)
            chosen = [x for x in _choose(epoch, max_samples) if broken.isdisjoint(flat_indices(x))]
            for drawn in chosen:
                self._fetch_and_collate(drawn)
        for failures in self._failures.values():
            indices, text = min(failures, key=lambda failure: len(failure[0]))
            if len(indices) == 1:  # samples that fail alone are all named
                indices = sorted({own[0] for own, _ in failures if len(own) == 1})
            count = f"({len(failures):,} of the {self.tried:,} batches tried)"
            found.problems.append(Problem("", indices, f"{text} {count}"))
        needs_workers = self.loader.num_workers and self.tried and not self._failures
        if needs_workers and (text := self._why_workers_fail(is_stream, chosen, found)):
            found.problems.append(Problem("", [], text))

    @property
    def works(self) -> bool:
        return self.tried > 0 and set(self._failures) <= {"fetching", "device", "sending"}

    def summary(self) -> str:
        failed = sum(map(len, self._failures.values()))
        return f"Loader: {self.tried - failed:,} of {self.tried:,} batches collate."

    def not_tried(self) -> tuple[str, ...]:
        parts = []
        if self.tried != self.in_an_epoch:
            parts.append("the other batches")
        if not self.through_workers:
            parts.append("workers")
        return (*parts, "later epochs")

    def _collate_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        items = list(waiting.values())
        self._collate(list(waiting), items if self.batched else items[0])

    def _fetch_and_collate(self, drawn: Any) -> None:
        dataset: Any = self.loader.dataset
        try:
            reading.on_fetch(drawn)
            if self.batched and getattr(dataset, "__getitems__", None):
                samples = dataset.__getitems__(drawn)
            else:
                samples = [dataset[index] for index in drawn] if self.batched else dataset[drawn]
        except (Exception, SystemExit) as error:
            self.tried += 1
            hint = f" {AS_SAMPLER}" * (not self.batched and isinstance(drawn, list))
            text = f"can't be fetched: {Failure(error).text}{hint}"
            self._fail(flat_indices(drawn), text, "fetching")
        else:
            self._collate(flat_indices(drawn), samples)

    def _collate(self, indices: list[int], samples: Any) -> None:
        self.tried += 1
        collate: Callable[[Any], Any] = self.loader.collate_fn
        kept = list(samples) if self.batched and type(samples) is list else []  # it may be sorted
        try:
            batch = collate(samples)
        except Exception as error:
            if len(kept) == len(indices):
                pairs = 0 if type(error).__name__ in self._failures else MOST_PAIRS  # one is enough
                indices, error = _fewest_that_fail(collate, indices, kept, error, pairs)
            text = f"the loader's {self.name} raises {Failure(error).text}"
            return self._fail(indices, text, type(error).__name__)
        if len(self._first_batches) < 2:
            self._first_batches.append(batch)
        if device := next((x.device for x in tensors_of(batch) if not x.is_cpu), None):
            self._fail(
                indices,
                f"the loader's {self.name} puts the batch on {device}, which fails in a worker and "
                "with pin_memory. Return it on the CPU, and move it in the training loop.",
                "device",
            )
        elif self.loader.num_workers and (reason := why_unsendable(batch)):
            self._fail(indices, f"the batch {reason}", "sending")

    def _fail(self, indices: list[int], text: str, kind: str) -> None:
        self._failures.setdefault(kind, []).append((sorted(indices), text))

    def _why_workers_fail(self, is_stream: bool, chosen: list[Any], found: Findings) -> str:
        loader = self.loader
        context = loader.multiprocessing_context
        method = context.get_start_method() if context else _default_start_method()
        parts = ["collate_fn", "worker_init_fn"] + ["dataset"] * (method != "fork")
        for part in parts:
            if reason := why_unpicklable(getattr(loader, part)):
                text = (
                    f"The loader's {part} can't be pickled ({reason}), which workers need unless "
                    "they are forked. Use a module-level function or class, or functools.partial."
                )
                if method != "fork":
                    return text
                found.remark(f"{text} On Windows and macOS they aren't.")

        count, names = 2 * loader.num_workers, ("num_workers", "pin_memory", *parts[:2])
        options = {name: getattr(loader, name) for name in names}
        if is_stream or not self.batched:
            options["batch_size"] = loader.batch_size
        if not is_stream:
            options["batch_sampler" if self.batched else "sampler"] = chosen[:count]
        timeout = loader.timeout or WORKER_TIMEOUT
        twin = DataLoader(
            loader.dataset, timeout=timeout, multiprocessing_context=context, **options
        )
        try:
            batches = list(islice(twin, count))
        except Exception as error:
            # Left to the garbage collector, each worker would later hold the program up for 5 s.
            traceback.clear_frames(error.__traceback__)
            cause = str(error).strip().rpartition("\n    ")[2].partition("\n")[2] or repr(error)
            return f"The loader works in this process, but not with workers: {Failure.clip(cause)}"
        self.through_workers = len(batches)
        if is_stream and _are_twins(batches) and not _are_twins(self._first_batches):
            return (
                "Every worker yields the whole stream, so each sample comes once per worker. In "
                "__iter__, keep only the share of torch.utils.data.get_worker_info()."
            )
        return ""


def _choose(epoch: list[Any], max_samples: int | None) -> list[Any]:
    """From all over the epoch, and always its last batch, which may be a small one."""
    if max_samples is None or not epoch:
        return epoch
    count = -(-max_samples * len(epoch) // (len(flat_indices(epoch)) or len(epoch)))
    others = random.Random(0).sample(range(len(epoch) - 1), min(count, len(epoch)) - 1)
    return [epoch[index] for index in (*sorted(others), -1)]


def _fewest_that_fail(
    collate: Callable[[Any], Any],
    indices: list[int],
    samples: list[Any],
    error: Exception,
    pairs: int,
) -> tuple[list[int], Exception]:
    """One or two samples that fail in the same way by themselves, or else the whole batch."""
    places = range(len(samples))
    for few in (*combinations(places, 1), *islice(combinations(places, 2), pairs)):
        try:
            collate([samples[place] for place in few])
        except Exception as own:
            if Failure(own).kind == Failure(error).kind:
                return [indices[place] for place in few], own
    return indices, error


def _default_start_method() -> str:
    return multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]


def _are_twins(batches: list[Any]) -> bool:
    """Whether the first two batches hold the same."""
    if len(batches) < 2 or repr(batches[0]) != repr(batches[1]):
        return False
    return all(map(torch.equal, tensors_of(batches[0]), tensors_of(batches[1])))

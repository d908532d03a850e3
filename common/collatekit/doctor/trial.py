"""Run a user's own loader: its sampler, its collate function, and its workers."""

import contextlib
import math
import random
from collections.abc import Callable
from itertools import combinations, islice
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from .._core.advice.findings import Findings, Problem
from . import reading
from .padding import Fields, PaddingCount, fields_of_samples
from .reading import ERRORS, Failure, Reader
from .sampling import AS_SAMPLER, draw_epoch, flat_indices
from .sending import tensors_of, why_unsendable
from .workers import try_workers

MOST_PAIRS = 200  # of a failing batch's samples, tried to find two that fail by themselves
MOST_MEASURED = 64  # batches whose padding is counted


class _BadBatch(NamedTuple):
    culprits: list[int]
    text: str


class Trial:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self.found = Findings(pins_dtypes=False)
        self._is_batched = loader.batch_sampler is not None
        self._name = getattr(loader.collate_fn, "__name__", type(loader.collate_fn).__name__)
        # The dataset indices of each batch, by what the collate function did with it.
        self._collated: list[list[int]] = []
        self._raised: list[list[int]] = []
        self._unfetched = 0
        self._bad: dict[str, list[_BadBatch]] = {}  # by kind of fault
        self._padding = PaddingCount()
        self._waiting: dict[int, Any] = {}  # a stream's items, until they fill a batch
        self._first_batches: list[Any] = []
        self._tried_whole_epoch = False
        self._tried_workers = False

    @property
    def works(self) -> bool:
        """Whether the collate function batched all that it was given."""
        return bool(self._collated) and not self._raised

    def batches_all_but(self, misfits: list[Problem]) -> bool:
        """Whether only these odd samples stop the collate function, which is then not at fault."""
        if self.works:
            return True
        odd = {index for problem in misfits for index in problem.indices}
        has_batched = any(len(indices) > 1 for indices in self._collated)
        return has_batched and all(odd.intersection(indices) for indices in self._raised)

    def take(self, index: int, item: Any) -> None:
        """For a stream, which may be good for one pass only: each item as it is read."""
        self._waiting[index] = item
        if len(self._waiting) == (self.loader.batch_size or 1):
            self._collate_waiting()

    def run(self, reader: Reader, unloadable: set[int], misfits: list[Problem]) -> None:
        """Batches with an `unloadable` sample, which is reported already, are passed over."""
        chosen = None
        if not reader.is_stream:
            chosen = self._choose_batches(reader, unloadable, misfits)
            for drawn in chosen:
                self._fetch_and_collate(drawn)
        else:
            if self._waiting and not self.loader.drop_last:
                self._collate_waiting()
            self._tried_whole_epoch = reader.count == reader.total
        self._report_bad_batches()
        self._padding.note_targets(self.found)
        if self.loader.num_workers and self.works and not self._bad:
            self._tried_workers = try_workers(self.loader, chosen, self._first_batches, self.found)

    def summary(self) -> str:
        count = f"Loader: {len(self._collated):,} of {self._tried:,} batches collate."
        if not self.works:
            return count
        return f"{count} {self._padding.sentence()}".strip()

    def not_tried(self) -> tuple[str, ...]:
        parts = []
        if not self._tried_whole_epoch:
            parts.append("the other batches")
        if not self._tried_workers:
            parts.append("workers")
        return (*parts, "later epochs")

    @property
    def _tried(self) -> int:
        return len(self._collated) + len(self._raised) + self._unfetched

    def _choose_batches(
        self, reader: Reader, unloadable: set[int], misfits: list[Problem]
    ) -> list[Any]:
        epoch = draw_epoch(self.loader, reader.max_samples, self.found)
        usable = [x for x in epoch.batches if unloadable.isdisjoint(flat_indices(x))]
        chosen = _spread_over(usable, reader.max_samples)
        self._tried_whole_epoch = epoch.is_whole and len(chosen) == len(epoch.batches)
        if not chosen and self._is_batched:
            # The sampler or the samples are at fault. The collate function may still be right.
            loadable = (index for index in reader.indices() if index not in unloadable)
            if batch := list(islice(loadable, self.loader.batch_size or 2)):
                chosen.append(batch)
        for problem in misfits:
            if set(problem.indices).isdisjoint(flat_indices(chosen)):
                chosen.append(self._batch_with(problem.indices[0], usable))
        return chosen

    def _batch_with(self, index: int, batches: list[Any]) -> Any:
        for drawn in batches:
            if index in flat_indices(drawn):
                return drawn
        if not self._is_batched:
            return index
        # A batch sampler may choose its batch mates, by size for instance, so none are made up.
        if self.loader.batch_size and batches:
            return [index, *batches[0][1:]]
        return [index]

    def _collate_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        items = list(waiting.values())
        self._collate(list(waiting), items if self._is_batched else items[0])

    def _fetch_and_collate(self, drawn: Any) -> None:
        try:
            samples = self._fetch(drawn)
        except ERRORS as error:
            self._unfetched += 1
            text = f"can't be fetched: {Failure(error).text}"
            if not self._is_batched and isinstance(drawn, list):
                text += f" {AS_SAMPLER}"
            self._fail("fetching", flat_indices(drawn), text)
        else:
            self._collate(flat_indices(drawn), samples)

    def _fetch(self, drawn: Any) -> Any:
        """As torch's own fetcher does it."""
        dataset: Any = self.loader.dataset
        if not self._is_batched:
            reading.on_fetch(drawn)
            return dataset[drawn]
        if getattr(dataset, "__getitems__", None):
            reading.on_fetch(drawn)
            return dataset.__getitems__(drawn)
        samples = []
        for index in drawn:
            reading.on_fetch(index)
            samples.append(dataset[index])
        return samples

    def _collate(self, indices: list[int], samples: Any) -> None:
        collate: Callable[[Any], Any] = self.loader.collate_fn
        in_order = []  # the collate function may sort its list in place
        if self._is_batched and type(samples) is list:
            in_order = list(samples)
        is_measured = len(self._collated) < MOST_MEASURED
        fields: Fields = {}
        if is_measured and isinstance(samples, list):
            # Here and below: what another library's type won't let us read goes undescribed.
            with contextlib.suppress(Exception):
                fields = fields_of_samples(samples)

        reading.on_fetch(indices)
        try:
            batch = collate(samples)
        except ERRORS as error:
            self._raised.append(indices)
            kind = type(error).__name__
            cause: BaseException = error
            if len(in_order) == len(indices):
                pairs = 0 if kind in self._bad else MOST_PAIRS  # one pair shows the fault
                indices, cause = _fewest_that_fail(collate, indices, in_order, error, pairs)
            self._fail(kind, indices, f"the loader's {self._name} raises {Failure(cause).text}")
            return

        self._collated.append(indices)
        if len(self._first_batches) < 2:
            self._first_batches.append(batch)
        if is_measured:
            with contextlib.suppress(Exception):
                self._padding.add(fields, batch)
        self._check_batch(indices, batch)

    def _check_batch(self, indices: list[int], batch: Any) -> None:
        if device := next((x.device for x in tensors_of(batch) if not x.is_cpu), None):
            text = (
                f"the loader's {self._name} puts the batch on {device}, which fails in a worker "
                "and with pin_memory. Return it on the CPU, and move it in the training loop."
            )
            self._fail("device", indices, text)
        elif self.loader.num_workers and (reason := why_unsendable(batch)):
            self._fail("sending", indices, f"the batch {reason}")

    def _fail(self, kind: str, culprits: list[int], text: str) -> None:
        self._bad.setdefault(kind, []).append(_BadBatch(sorted(culprits), text))

    def _report_bad_batches(self) -> None:
        for batches in self._bad.values():
            culprits, text = min(batches, key=lambda batch: len(batch.culprits))
            if len(culprits) == 1:  # samples that fail alone are all named
                culprits = sorted({own[0] for own, _ in batches if len(own) == 1})
            count = f"({len(batches):,} of the {self._tried:,} batches tried)"
            self.found.problems.append(Problem("", culprits, f"{text} {count}"))


def _spread_over(batches: list[Any], max_samples: int | None) -> list[Any]:
    """Batches from all over the epoch, and always its last one, which may be small."""
    if max_samples is None or not batches:
        return list(batches)
    samples = len(flat_indices(batches)) or len(batches)
    count = min(len(batches), math.ceil(max_samples * len(batches) / samples))
    others = random.Random(0).sample(range(len(batches) - 1), count - 1)
    return [batches[number] for number in (*sorted(others), -1)]


def _fewest_that_fail(
    collate: Callable[[Any], Any],
    indices: list[int],
    samples: list[Any],
    error: BaseException,
    pairs: int,
) -> tuple[list[int], BaseException]:
    """One or two samples that fail in the same way by themselves, or else the whole batch."""
    places = range(len(samples))
    for few in (*combinations(places, 1), *islice(combinations(places, 2), pairs)):
        try:
            collate([samples[place] for place in few])
        except ERRORS as own:
            if Failure(own).kind == Failure(error).kind:
                return [indices[place] for place in few], own
    return indices, error

"""Read samples from any kind of dataset, carrying on past the ones that raise."""

import inspect
import random
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from .._core.errors import DOCTOR
from ..stream import BucketStream

MOST_FAILURES_IN_A_ROW = 100  # for a stream, which may go on failing for ever
MOST_CHARACTERS = 500  # of an error's message
ERRORS = (Exception, SystemExit)  # people call sys.exit("bad file") in __getitem__

# Called with the index, or the list of indices, that is about to be fetched or collated. A sample
# may kill the process, so a caller that wants to name it replaces this and notes them elsewhere.
on_fetch: Callable[[Any], None] = lambda indices: None  # noqa: E731


class Failure:
    """Stands in for a sample that raised."""

    def __init__(self, error: BaseException, consequence: str = "") -> None:
        self.text = f"{type(error).__name__}: {self.clip(str(error))}{consequence}"
        self.kind = re.sub(r"\d+|'[^']*'", "", self.text)  # numbers and quoted names aside

    @staticmethod
    def clip(message: str) -> str:
        """One line. The report has advice of its own, so that of a CollateError is left out."""
        if DOCTOR in message:
            message = message.partition("\n")[0]
        return " ".join(message.split())[:MOST_CHARACTERS]


class Reader:
    """Yields (dataset index, sample or Failure). `total` is None while it is unknown.

    `watch` is called with each item of a stream and its index.
    """

    def __init__(
        self,
        dataset: Any,
        max_samples: int | None,
        progress: bool,
        watch: Callable[[int, Any], None] | None = None,
    ) -> None:
        self.dataset, self.watch = dataset, watch
        self.max_samples, self.progress = max_samples, progress
        indexed = hasattr(self.dataset, "__getitem__") and hasattr(self.dataset, "__len__")
        self.is_stream = isinstance(self.dataset, IterableDataset) or not indexed
        if self.is_stream and not hasattr(self.dataset, "__iter__"):
            raise TypeError(
                f"{type(self.dataset).__name__} is no dataset: it needs __getitem__ and __len__, "
                "or __iter__."
            )
        self.total = None if self.is_stream else len(self.dataset)
        self.count = 0
        self.stream_failed = False

    def indices(self) -> Sequence[int]:
        """Those to read. They come from all over, since files are often sorted by class."""
        every = range(len(self.dataset))
        if self.max_samples is None or self.max_samples >= len(every):
            return every
        return sorted(random.Random(0).sample(every, self.max_samples))

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        shown = 0.0
        for entry in self._stream() if self.is_stream else self._by_index():
            self.count += 1
            if self.progress and time.monotonic() - shown > 0.5:
                self._show("")
                shown = time.monotonic()
            yield entry
        if self.progress:
            self._show("\n")

    def _show(self, end: str) -> None:
        goal = min((n for n in (self.total, self.max_samples) if n is not None), default=None)
        text = f"\rreading samples: {self.count:,}"
        if goal:
            text += f"/{goal:,}"
        print(text, end=end, file=sys.stderr, flush=True)

    def _by_index(self) -> Iterator[tuple[int, Any]]:
        hint = ""
        if hasattr(self.dataset, "iloc"):
            hint = ". A DataFrame is indexed by column: return frame.iloc[i] from a Dataset."
        for index in self.indices():
            on_fetch(index)
            try:
                sample = self.dataset[index]
            except ERRORS as error:
                sample = Failure(error, hint)
            yield index, sample

    def _stream(self) -> Iterator[tuple[int, Any]]:
        iterator = None
        failures = 0  # in a row
        while self.max_samples is None or self.count < self.max_samples:
            index = self.count
            on_fetch(index)
            try:
                if iterator is None:
                    iterator = iter(self.dataset)
                item = next(iterator)
            except StopIteration:
                if failures:  # a wrapper around a generator ends too, once that has raised
                    self.stream_failed = True
                else:
                    self.total = index
                return
            except ERRORS as error:
                failures += 1
                is_over = iterator is None or inspect.isgenerator(iterator)
                if is_over or failures >= MOST_FAILURES_IN_A_ROW:
                    self.stream_failed = True
                    yield index, Failure(error, ". The stream can't go on after that.")
                    return
                yield index, Failure(error)
                continue
            failures = 0
            if isinstance(self.dataset, BucketStream):  # whose items are batches
                yield from enumerate(item, index)
            else:
                yield index, item
            if self.watch:
                self.watch(index, item)

"""Read samples from any kind of dataset, carrying on past the ones that raise."""

import random
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import IterableDataset

from .._core.errors import DOCTOR
from ..stream import BucketStream

MOST_FAILURES_IN_A_ROW = 100  # for a stream, which may go on failing for ever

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
        return " ".join((message.partition("\n")[0] if DOCTOR in message else message).split())[
            :500
        ]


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
        text = f"\rreading samples: {self.count:,}" + (f"/{goal:,}" if goal else "")
        print(text, end=end, file=sys.stderr, flush=True)

    def _by_index(self) -> Iterator[tuple[int, Any]]:
        indices: Any = range(len(self.dataset))
        if self.max_samples is not None and self.max_samples < len(indices):
            # From all over the dataset, since files are often sorted by class or by source.
            indices = sorted(random.Random(0).sample(indices, self.max_samples))
        for index in indices:
            on_fetch(index)
            try:
                sample = self.dataset[index]
            except (Exception, SystemExit) as error:
                is_frame = hasattr(self.dataset, "iloc")
                hint = ". A DataFrame is indexed by column: return frame.iloc[i] from a Dataset."
                sample = Failure(error, hint if is_frame else "")
            yield index, sample

    def _stream(self) -> Iterator[tuple[int, Any]]:
        iterator, failures = None, 0
        while self.max_samples is None or self.count < self.max_samples:
            index = self.count
            on_fetch(index)
            try:
                iterator = iter(self.dataset) if iterator is None else iterator
                item, failures = next(iterator), 0
            except StopIteration:
                self.total = None if failures else index
                return
            except (Exception, SystemExit) as error:
                failures += 1
                ends = (
                    iterator is None
                    or hasattr(iterator, "gi_frame")
                    or failures >= MOST_FAILURES_IN_A_ROW
                )
                yield index, Failure(error, ". The stream can't go on after that." if ends else "")
                if ends:
                    return
            else:
                yield from enumerate(
                    item if isinstance(self.dataset, BucketStream) else [item], index
                )
                if self.watch:
                    self.watch(index, item)

"""Samples that arrive as columns, so that a rule can take a whole field in one step."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np


class Flat(NamedTuple):
    """A field of Python numbers, or of flat lists of them, as one array."""

    numbers: np.ndarray
    lengths: np.ndarray | None  # [B], or None for one number per sample


class Columns(Sequence[dict[str, Any]]):
    """To `Collate`, a field at a time. To any other collate function, a sequence of dicts."""

    names: list[str]

    @abstractmethod
    def values(self, name: str) -> list[Any]:
        """A field as Python values, one per sample."""

    @abstractmethod
    def flat(self, name: str) -> Flat | None:
        """The same values as an array, if they are such numbers, with none missing."""

    @cached_property
    def _samples(self) -> list[dict[str, Any]]:
        rows = zip(*map(self.values, self.names), strict=True)
        return [dict(zip(self.names, row, strict=True)) for row in rows]

    def __getitem__(self, index: Any) -> Any:
        return self._samples[index]

"""Samples that arrive as columns, so that a rule can take a whole field in one step."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Flat(NamedTuple):
    """A field of Python numbers, or of flat lists of them, as one array."""

    numbers: np.ndarray
    lengths: np.ndarray | None  # [B], or None for one number per sample


class Columns(list[dict[str, Any]]):
    """To `Collate`, a field at a time. To all else, a list of dicts, made when it is first used."""

    def __init__(self, names: list[str], size: int) -> None:
        self.names, self._size = names, size
        self.untouched = True  # once the dicts exist they may be edited, and the columns are stale

    def values(self, name: str) -> list[Any]:
        """A field as Python values, one per sample."""
        raise NotImplementedError

    def flat(self, name: str) -> Flat | None:
        """The same values as an array, if they are such numbers, with none missing."""
        raise NotImplementedError

    def _fill(self) -> None:
        if self.untouched:
            rows = zip(*map(self.values, self.names), strict=True)
            list.extend(self, (dict(zip(self.names, row, strict=True)) for row in rows))
            self.untouched = False

    def __len__(self) -> int:
        return self._size if self.untouched else list.__len__(self)

    def __radd__(self, other: list[Any]) -> list[Any]:
        return other + list(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[type, tuple[list[Any]]]:
        return list, (list(self),)  # the rows, and not the table that they came from


def _filling(method: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        for argument in arguments:
            if isinstance(argument, Columns):
                argument._fill()
        return method(*arguments, **options)

    return call


for _name in vars(list).keys() - vars(Columns).keys():
    if _name not in ("__new__", "__getattribute__", "__class_getitem__", "__hash__"):
        setattr(Columns, _name, _filling(getattr(list, _name)))

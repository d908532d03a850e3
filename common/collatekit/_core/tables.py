"""Tables and their rows, whose columns have names. A tensor keeps only their positions."""

from collections.abc import Hashable
from typing import Any

from .errors import Place
from .records import is_from


def is_table_or_row(value: Any) -> bool:
    if is_from(type(value), "pandas", "Series"):
        return value.index.inferred_type == "string"
    return is_from(type(value), "pandas", "DataFrame")


def check_column_names(tables: list[tuple[int, Any]], may_differ: bool, place: Place) -> None:
    """Each table comes with its sample's position. The columns `may_differ` if they are padded."""
    named = [(i, x.axes[-1].tolist()) for i, x in tables if x.size]
    if not named:
        return
    first, expected = named[0]
    orders: dict[frozenset[Hashable], tuple[int, list[Hashable]]] = {}
    for position, names in named:
        if may_differ:  # but the same names in another order are still a mistake
            first, expected = orders.setdefault(frozenset(names), (position, names))
        if names != expected:
            at = _first_difference(expected, names)
            raise place.error(
                f"from position {at} on, {place.name(first)} has the names {expected[at : at + 3]} "
                f"but {place.name(position)} has {names[at : at + 3]}.",
                "select the same names in the same order in __getitem__, as in frame[names]. If "
                "only the positions matter, return frame.to_numpy().",
                cause="A tensor has no names, so different columns would be joined.",
            )


def _first_difference(first: list[Hashable], second: list[Hashable]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))

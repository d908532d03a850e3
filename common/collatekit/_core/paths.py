"""Match the paths in `Collate`'s rules to the fields of a sample, one level at a time."""

import difflib
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

from .errors import Place

AnyRule = Callable[[list[Any]], Any]


class Route(NamedTuple):
    """A rule on its way to its field."""

    path: Hashable  # as the user wrote it
    rest: tuple[Hashable, ...]  # the keys still to go through
    rule: Any  # or a mask's name

    @classmethod
    def parse(cls, path: Hashable, rule: Any) -> "Route":
        if isinstance(path, str):
            return cls(path, tuple(path.split(".")), rule)
        return cls(path, path if isinstance(path, tuple) else (path,), rule)

    def through(self, key: Hashable) -> "Route | None":
        """This route one level down, if it leads through `key`."""
        # In a dotted path, "0" stands for the key 0 too, and "a.b" for the key "a.b".
        step = tuple(str(key).split(".")) if isinstance(self.path, str) else (key,)
        if self.rest[: len(step)] != step:
            return None
        return Route(self.path, self.rest[len(step) :], self.rule)


class Routes(tuple[Route, ...]):
    """The routes that have reached one field. Matching is slow, so its outcome is remembered."""

    def __init__(self, routes: Iterable[Route] = ()) -> None:
        self._known: dict[Hashable, dict[Hashable, Routes]] = {}

    def __reduce__(self) -> tuple[type, tuple[tuple[Route, ...]]]:
        return Routes, (tuple(self),)

    def onward(
        self, keys: tuple[Hashable, ...], by_position: bool, place: Place, what: str = "rule"
    ) -> dict[Hashable, "Routes"]:
        """The routes through each key. With `by_position`, a key's index leads there too."""
        known = self._known.get((keys, by_position))
        if known is None:
            if len(self._known) >= 16:  # keys that keep changing must not fill the memory
                self._known.clear()
            matched = _distribute(self, keys, by_position, place, what)
            known = self._known[keys, by_position] = {k: Routes(r) for k, r in matched.items()}
        return known


def one_letter_apart(first: str, second: str) -> bool:
    """Whether one letter is added, dropped or changed, or two neighbours are swapped."""
    short, long = sorted((first, second), key=len)
    if len(long) < 2:
        return False  # "x" is no misspelling of "y"
    while short and short[0] == long[0]:
        short, long = short[1:], long[1:]
    if len(short) != len(long):
        return short == long[1:]
    is_swap = short[:2] == long[1::-1] and short[2:] == long[2:]
    return bool(short) and (short[1:] == long[1:] or is_swap)


def _distribute(
    routes: Routes, keys: Iterable[Hashable], by_position: bool, place: Place, what: str
) -> dict[Hashable, list[Route]]:
    onward: dict[Hashable, list[Route]] = {key: [] for key in keys}
    for route in routes:
        matched = False
        for index, key in enumerate(onward):
            step = route.through(key) or (route.through(index) if by_position else None)
            if step:
                onward[key].append(step)
                matched = True
        if not matched:
            names = [str(key) for key in onward]
            close = difflib.get_close_matches(str(route.rest[0]), names, n=1)
            raise place.error(
                f"the {what} for {route.path!r} matches no field. The fields here are "
                f"{', '.join(names[:20])}{', ...' if len(names) > 20 else ''}.",
                f"did you mean {close[0]!r}?"
                if close
                else f"correct the path, or remove the {what}.",
            )
    return onward

"""A rule as advice gives it: the call that makes it. The rules themselves lie a layer above."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..nested import Path


@dataclass(repr=False)
class Call:
    name: str
    inner: Any = None  # a Call, a user's own rule, or a dict of those by path
    settings: dict[str, Any] = field(default_factory=dict)

    def fold(self, make: Callable[[str, list[Any], dict[str, Any]], Any]) -> Any:
        """`make(name, arguments, settings)` for each call, from the inside out."""

        def folded(part: Any) -> Any:
            if isinstance(part, dict):
                return {path: folded(rule) for path, rule in part.items()}
            return part.fold(make) if isinstance(part, Call) else part

        return make(self.name, [] if self.inner is None else [folded(self.inner)], self.settings)

    def with_pad_settings(self, own: Mapping[str, Any]) -> "Call":
        def make(name: str, inner: list[Any], settings: dict[str, Any]) -> Call:
            return Call(name, *inner, settings={**settings, **own} if name == "Pad" else settings)  # type: ignore[misc]

        return self.fold(make)

    def packed(self) -> "Call":
        """The same with Pack wherever one dim is padded."""

        def make(name: str, inner: list[Any], settings: dict[str, Any]) -> Call:
            if name == "Pad" and isinstance(settings.get("dims", 0), int):
                renamed = {"dims": "dim", "dtype": "dtype"}
                name, settings = "Pack", {renamed[k]: settings[k] for k in renamed if k in settings}
            return Call(name, *inner, settings=settings)  # type: ignore[misc]

        return self.fold(make)

    def __repr__(self) -> str:
        arguments = [] if self.inner is None else [_text(self.inner)]
        arguments += [f"{name}={value!r}" for name, value in self.settings.items()]
        return f"{self.name}({', '.join(arguments)})"


Rules = dict[Path, Call]


def _text(part: Any) -> str:
    if isinstance(part, dict):
        return "{" + ", ".join(f"{path!r}: {_text(rule)}" for path, rule in part.items()) + "}"
    return getattr(part, "__name__", None) or repr(part)


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def overlap(first: str, second: str) -> bool:
    """Whether one dotted path is the other, or leads through it."""
    short, long = sorted((first, second), key=len)
    return not short or f"{long}.".startswith(f"{short}.")


def written(path: Path) -> Hashable:
    """A path in the shortest form that `Collate` takes."""
    if not path or any(not isinstance(part, str | int) or "." in str(part) for part in path):
        return path
    return path[0] if len(path) == 1 else dotted(path)


def collate_call(rules: Mapping[Hashable, Any], **settings: Any) -> Call:
    """From rules by written path. Settings that are off are left out."""
    settings = {name: value for name, value in settings.items() if value}
    return Call("Collate", rules.get((), dict(rules) or None), settings)


def as_collate(rules: Rules, skip_none: bool = False) -> Call:
    return collate_call({written(path): rule for path, rule in rules.items()}, skip_none=skip_none)

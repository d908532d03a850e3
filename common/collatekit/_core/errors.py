"""The one error class, and the place in a batch that an error is about."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

DOCTOR = "To find every odd sample by dataset index: collatekit doctor -- SCRIPT, or diagnose()."


class CollateError(ValueError):
    """Samples can't be batched as asked. The message gives the field, the cause and the fix.

    It counts samples by their place in the batch. `diagnose` gives dataset indices. Everything is
    in the message, because a DataLoader rebuilds a worker's exception from its text.
    """


class Misfit(CollateError):
    """The samples don't fit a rule. The entry point, which sees all of them, adds the advice."""

    path: tuple[Hashable, ...] = ()


def sample_name(position: int) -> str:
    return f"sample {position}"


class Place(NamedTuple):
    """The field being collated, and how to name the sample behind each of its values."""

    path: tuple[Hashable, ...] = ()
    name: Callable[[int], str] = sample_name
    masked: tuple[str, ...] | None = None  # in a plain batch only: the paths that get a mask

    def child(self, key: Hashable) -> "Place":
        return Place((*self.path, key), self.name, self.masked)

    @property
    def dotted(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def prefix(self) -> str:
        return f'field "{self.dotted}": ' if self.path else ""

    def misfit(self, evidence: str) -> Misfit:
        error = Misfit(self.prefix + evidence)
        error.path = self.path
        return error

    def error(self, evidence: str, fix: str, cause: str = "") -> CollateError:
        lines = [self.prefix + evidence, cause, f"Fix: {fix}", DOCTOR]
        return CollateError("\n".join(line for line in lines if line))

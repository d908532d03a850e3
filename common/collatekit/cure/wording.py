"""The last lines of a report on a leak."""

from .finding_masks import NotTried
from .remedies import Remedy

_LIBRARY = __name__.rsplit(".", 2)[0]  # the folder may be a copy, inside another package


def cured(remedies: list[Remedy]) -> list[str]:
    kinds = " and ".join(dict.fromkeys(remedy.kind for remedy in remedies))
    return [
        f"masked was tried, and cures it. Paste this where you have made your {kinds}:",
        f"  from {_LIBRARY} import masked",
        *(f"  {remedy.variable} = {remedy}" for remedy in remedies),
    ]


def not_cured(remedies: list[Remedy], reason: str) -> list[str]:
    reason = reason.partition("\n")[0].rstrip(".")
    reason = reason[0].upper() + reason[1:]
    return [f"{' and '.join(map(str, remedies))} was tried, and doesn't cure it. {reason}."]


def not_tried(reason: NotTried) -> list[str]:
    return [f"masked wasn't tried, since {reason}."]


def failure(error: Exception) -> str:
    """A reason for `not_cured`."""
    from ..masking import UnsupportedOperation

    if isinstance(error, UnsupportedOperation):
        return f"It refuses: {error}"
    return f"It raises {type(error).__name__}: {error}"


def difference(line: object) -> str:
    """A reason for `not_cured`. `line` is that of the next leak, if it has one."""
    return f"A difference remains at {line}" if line else "A difference remains"

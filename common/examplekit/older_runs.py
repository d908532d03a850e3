"""A run that began in format version 1 or 2 goes on with its data read as it was then.

Those versions skipped or accepted some faults that a new run refuses, and read some images
differently. The checkpoint's hashes still decide whether the data is the run's own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .errors import UserError, note

_IS_OLDER = ContextVar("is_older", default=False)


@contextmanager
def reading_as(first_version: int) -> Iterator[None]:
    """Read data for a run that began in this format version."""
    token = _IS_OLDER.set(first_version < 3)
    try:
        yield
    finally:
        _IS_OLDER.reset(token)


def is_older_run() -> bool:
    return _IS_OLDER.get()


def refuse(message: str) -> None:
    """Raise `UserError`. For an older run it only notes the fault, and the caller goes on."""
    if not is_older_run():
        raise UserError(message)
    note(f"the run goes on with its data as it was, but a new run would stop here: {message}")

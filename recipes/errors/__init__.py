"""The runnable cases behind docs/errors.md. `python -m recipes.errors` writes that page."""

from . import collating, consuming, silent
from .entry import ENTRIES

__all__ = ["ENTRIES", "collating", "consuming", "silent"]

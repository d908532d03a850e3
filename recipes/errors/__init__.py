"""The runnable cases behind docs/errors.md. `python -m recipes.errors` writes that page."""

from . import (
    collating,
    consuming,
    field_types,
    loading,
    silent_batches,
    silent_layers,
    silent_losses,
    with_transformers,
)
from .entry import ENTRIES

__all__ = [
    "ENTRIES",
    "collating",
    "consuming",
    "field_types",
    "loading",
    "silent_batches",
    "silent_layers",
    "silent_losses",
    "with_transformers",
]

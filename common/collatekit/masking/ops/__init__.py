"""The handlers, one file per kind of operation. Importing a file enters them in the table."""

from . import (
    indexing,
    layout,
    metadata,
    norms,
    pointwise,
    products,
    reductions,
    resampling,
    windows,
)

__all__ = [
    "indexing",
    "layout",
    "metadata",
    "norms",
    "pointwise",
    "products",
    "reductions",
    "resampling",
    "windows",
]

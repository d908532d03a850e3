"""The rules, one file per kind of operation. Importing a file enters them in the table."""

from . import (  # noqa: F401
    along,
    attention,
    contractions,
    creation,
    indexing,
    joining,
    layout,
    legacy_constructors,
    losses,
    metadata,
    norms,
    packing,
    pointwise,
    recurrent,
    reductions,
    resizing,
    row_writes,
    scattering,
    windows,
)

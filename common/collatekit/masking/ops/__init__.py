"""The rules, one file per kind of operation. Importing a file enters them in the table."""

from . import along, attention, contractions, creation, indexing, joining, layout  # noqa: F401, I001
from . import losses, metadata, norms, pointwise, recurrent, reductions, resizing, windows  # noqa: F401
from . import row_writes  # noqa: F401

"""Try whether `masked` cures a leak, for the doctor and for `check_invariance`.

1. `remedies_for` finds the model that leaks, and works out its `masks=` from the recorded runs.
2. The tool runs its comparison again, with a `Remedy`'s wrapper in that model's place.
3. `wording` gives the lines to paste if nothing differed, and otherwise one line that says why not.
"""

from . import wording
from .finding_masks import NoSizes, NotTried
from .remedies import Evidence, Remedy, leaking_models, remedies_for

__all__ = ["Evidence", "NoSizes", "NotTried", "Remedy", "leaking_models", "remedies_for", "wording"]

"""`masked`: run a model that was written for one sample on a padded batch, as if each were alone.

The model sees `Ragged` tensors, which know where their batch is and each sample's real size. Every
torch call on one goes to a rule in `ops/`. docs/masked-engine.md is the map.
"""

from . import ops
from .ragged import handles
from .real_rows import attention, rules, views  # noqa: F401
from .table import UnsupportedOperation
from .wrapper import masked

__all__ = ["UnsupportedOperation", "handles", "masked", "ops"]

"""`masked`: run an unmodified conv net on a padded batch, as if each image were alone.

The model sees `Ragged` tensors, which know each sample's real size. Every torch call on one goes
to a handler from `ops/`, and a call with no handler is refused.
"""

from . import ops
from .table import UnsupportedOperation, handles
from .wrapper import masked

__all__ = ["UnsupportedOperation", "handles", "masked", "ops"]

"""The rules: each turns one field's values, one per sample, into that field of the batch."""

from .maybe import Maybe
from .pack import Pack
from .pad import Pad
from .resize import Resize
from .stack import Keep, Stack

__all__ = ["Keep", "Maybe", "Pack", "Pad", "Resize", "Stack"]

"""What the examples share besides batching: run folders, plots, flags and file readers.

It serves an example's loop, and `loop.py` shows how. These are the names that a `fixed.py` needs.
"""

from .args import parse_training, require_at_least
from .batching import batch_sampler, ordinary_batch, predict
from .errors import UserError, note, run_command
from .loop import Training
from .run import Run

__all__ = [
    "Run",
    "Training",
    "UserError",
    "batch_sampler",
    "note",
    "ordinary_batch",
    "parse_training",
    "predict",
    "require_at_least",
    "run_command",
]

"""What the examples share besides batching: run folders, plots, flags and file readers.

It serves an example's loop, and `loop.py` shows how. These are the names that a `fixed.py` needs.
"""

from .args import parse_training, require_at_least
from .batching import batch_sampler, budget, ordinary_batch, predict, rank_and_world_size
from .errors import UserError, note, run_command
from .loop import Parts, Training
from .run import Run

__all__ = [
    "Parts",
    "Run",
    "Training",
    "UserError",
    "batch_sampler",
    "budget",
    "note",
    "ordinary_batch",
    "parse_training",
    "predict",
    "rank_and_world_size",
    "require_at_least",
    "run_command",
]

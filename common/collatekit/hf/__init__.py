"""For transformers' models and its Trainer. Importing this doesn't import transformers."""

from .collator import PackedCollator
from .trainer import TokenBudget
from .version import check_version

check_version()

__all__ = ["PackedCollator", "TokenBudget"]

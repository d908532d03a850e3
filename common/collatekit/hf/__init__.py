"""For transformers' models and its Trainer. Importing this doesn't import transformers."""

from .collator import PackedCollator
from .trainer import TokenBudget

__all__ = ["PackedCollator", "TokenBudget"]

"""Run a model over a data set in batches, and get each sample's own result back."""

from .running import by_index, predict

__all__ = ["by_index", "predict"]

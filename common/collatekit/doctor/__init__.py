"""`diagnose`: read a dataset, say what stops it from batching, and write its `Collate`."""

from .diagnosis import Diagnosis
from .examine import diagnose

__all__ = ["Diagnosis", "diagnose"]

"""Batch variable-size data in PyTorch. Needs torch and NumPy only, so the folder can be copied."""

from .batch import to_device, uncollate
from .collate import Collate
from .containers import Packed, Padded
from .errors import CollateError
from .rules import Keep, Pack, Pad, Resize, Stack
from .sampler import BucketBatchSampler

__all__ = [
    "BucketBatchSampler",
    "Collate",
    "CollateError",
    "Keep",
    "Pack",
    "Packed",
    "Pad",
    "Padded",
    "Resize",
    "Stack",
    "to_device",
    "uncollate",
]

"""Batch variable-size data in PyTorch. Needs torch and NumPy only, so the folder can be copied."""

import importlib
from typing import TYPE_CHECKING, Any

from ._core.errors import CollateError
from ._core.released import keep_module_paths
from .attend import attention
from .batch import to_device, uncollate
from .collate import Collate
from .containers import Packed, Padded
from .doctor import Diagnosis, diagnose
from .inference import predict
from .invariance import InvarianceReport, check_invariance
from .loader import ResumableLoader
from .micro import MicroBatches
from .packing import PackBatchSampler
from .rules import Keep, Maybe, Pack, Pad, Resize, Stack
from .sampler import BucketBatchSampler
from .stream import BucketStream

if TYPE_CHECKING:
    from .masking import UnsupportedOperation, masked

keep_module_paths(__name__)


def __getattr__(name: str) -> Any:
    """`masking` loads on first use, since it alone needs torch's private names to stay put."""
    if name not in ("masking", "masked", "UnsupportedOperation"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    masking = importlib.import_module(".masking", __name__)
    return masking if name == "masking" else getattr(masking, name)


__all__ = [
    "BucketBatchSampler",
    "BucketStream",
    "Collate",
    "CollateError",
    "Diagnosis",
    "InvarianceReport",
    "Keep",
    "Maybe",
    "MicroBatches",
    "Pack",
    "PackBatchSampler",
    "Packed",
    "Pad",
    "Padded",
    "Resize",
    "ResumableLoader",
    "Stack",
    "UnsupportedOperation",
    "attention",
    "check_invariance",
    "diagnose",
    "masked",
    "predict",
    "to_device",
    "uncollate",
]

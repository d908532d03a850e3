"""Batch variable-size data in PyTorch. Needs torch and NumPy only, so the folder can be copied."""

from ._core.errors import CollateError
from ._core.released import keep_module_paths
from .attend import attention
from .batch import to_device, uncollate
from .collate import Collate
from .containers import Packed, Padded
from .doctor import Diagnosis, diagnose
from .inference import predict
from .invariance import InvarianceReport, check_invariance
from .masking import UnsupportedOperation, masked
from .micro import MicroBatches
from .packing import PackBatchSampler
from .rules import Keep, Maybe, Pack, Pad, Resize, Stack
from .sampler import BucketBatchSampler
from .stream import BucketStream

keep_module_paths(__name__)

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

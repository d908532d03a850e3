"""An image that was saved as an array: .npy, or .npz or .pt with one array in it."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from examplekit.errors import UserError, shorten

SUFFIXES = ".npy", ".npz", ".pt", ".pth"


def read_array(path: Path, channels_first: bool) -> np.ndarray:
    """[W, H, C]. Nothing in the file is run as code."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        array: Any = np.lib.format.open_memmap(path, mode="r")  # which reads the header only
    elif suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            array = archive[_only(path, archive.files)]
    else:
        array = _tensor(path)
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf":
        raise UserError(
            f"{path}: holds {array.dtype} of shape {list(array.shape)}. Save real numbers of "
            "shape W×H×C, or W×H for one channel."
        )
    return np.atleast_3d(array.T if channels_first else array)


def _tensor(path: Path) -> np.ndarray:
    content = torch.load(path, map_location="cpu", weights_only=True)
    if isinstance(content, dict):
        content = content[_only(path, list(content))]
    if not isinstance(content, torch.Tensor):
        raise UserError(f"{path}: holds a {type(content).__name__}. Save one tensor in it.")
    if content.dtype == torch.bfloat16:  # which NumPy lacks
        content = content.float()
    return content.numpy(force=True)


def _only(path: Path, names: list[str]) -> str:
    if len(names) != 1:
        raise UserError(f"{path}: holds {shorten(names)}. Save the image alone in it.")
    return names[0]

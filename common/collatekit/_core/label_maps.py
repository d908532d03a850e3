"""Tell label maps, whose values must not be blended, from pictures."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from .records import is_from

FEW_VALUES = 10  # the darkest photo of our traffic signs has 13 levels of grey
GLANCE = 8  # rows that a first look takes in


def has_mask_type(value: Any) -> bool:
    return is_from(type(value), "torchvision.tv_tensors", "Mask")


def first_label_map(images: Sequence[Tensor]) -> int | None:
    """The position of the first, if all look like label maps. An image of one colour has no say.

    One picture clears its batch, so that a drawing among photos is no reason to refuse them.
    """
    first = None
    for position, image in enumerate(images):
        if type(image) is not Tensor or image.is_meta:
            return None  # there are no values to read
        height, width = image.shape[-2:]
        # A few rows of one channel settle it for nearly every picture.
        glance = image[(0,) * (image.dim() - 2)][:: max(height // GLANCE, 1)]
        if not _may_be_labels(_rows(glance)):
            return None
        rows = _rows(image)
        planes = rows.reshape(-1, height * width)
        if (planes == planes[:, :1]).all():
            continue
        if not (_may_be_labels(rows) and _may_be_labels(_rows(image.mT))):
            return None
        first = position if first is None else first
    return first


def _rows(image: Tensor) -> np.ndarray:
    return image.float().numpy(force=True).reshape(-1, image.shape[-1])


def _may_be_labels(rows: np.ndarray) -> bool:
    """Whether there are only a few values that repeat, or flat regions with sharp edges."""
    edges = rows[:, 1:] != rows[:, :-1]
    # In a picture, an edge has pixels in between, which differ from both of their neighbours.
    between = np.count_nonzero(edges[:, 1:] & edges[:, :-1])
    edge_count = np.count_nonzero(edges)
    if edge_count <= edges.size / 5 and between <= edge_count / 4:
        return True
    most = min(FEW_VALUES, rows.size // 2)
    return len(np.unique(rows)) <= most

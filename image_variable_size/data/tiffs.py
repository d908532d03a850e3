"""A TIFF with more bands or bits than Pillow keeps, read with tifffile."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import PHOTOMETRIC

from examplekit.errors import UserError

from .pictures import as_rgb, upright

_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_COLOURS = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.RGB: 3}


def is_rich_tiff(path: Path) -> bool:
    """Whether this is a TIFF other than one ordinary picture of at most 8 bits."""
    with path.open("rb") as file:
        if file.read(4) not in _SIGNATURES:
            return False
    with tifffile.TiffFile(path) as tiff:
        page = _stacks(tiff)[0].keyframe
        is_shallow = np.max(page.bitspersample) <= 8 and page.sampleformat == 1  # unsigned
        return not (is_shallow and _is_picture(tiff))


def header(path: Path) -> tuple[tuple[int, int, int], np.dtype[Any]]:
    """The upright W, H and C, and the type of the values."""
    with tifffile.TiffFile(path) as tiff:
        first = _stacks(tiff)[0]
        stored = np.broadcast_to(0, _plane(first))  # takes no memory
        height, width = upright(stored, _orientation(tiff)).shape
        return (width, height, 3 if _is_picture(tiff) else _count_bands(tiff)), first.dtype


def pixels(path: Path) -> np.ndarray:
    """[H, W, C]. Each page and each of its samples is a channel, in the file's order."""
    with tifffile.TiffFile(path) as tiff:
        bands = []
        for stack in _stacks(tiff):
            plane = stack.axes.index("Y"), stack.axes.index("X")
            values = np.moveaxis(stack.asarray(), plane, (0, 1))  # [H, W, ...]
            if stack.keyframe.photometric == PHOTOMETRIC.MINISWHITE and values.dtype.kind in "bu":
                values = ~values
            bands.append(values.reshape(*_plane(stack), -1))
        image = upright(np.concatenate(bands, axis=2), _orientation(tiff))
        return as_rgb(image) if _is_picture(tiff) else image


def _stacks(tiff: tifffile.TiffFile) -> list[Any]:
    """The series of pages, without thumbnails and masks."""
    stacks = [s for s in tiff.series if not (s.keyframe.is_reduced or s.keyframe.is_mask)]
    if not stacks:
        raise ValueError("it has no pages")
    if len({(_plane(stack), stack.dtype) for stack in stacks}) > 1:
        raise UserError(
            f"{tiff.filehandle.path}: its pages differ in size or type, so they aren't the bands "
            "of one image. Save each as a file of its own."
        )
    return stacks


def _is_picture(tiff: tifffile.TiffFile) -> bool:
    """Whether the file is one page in grey or in colour, with no further band but transparency."""
    page = _stacks(tiff)[0].keyframe
    if _count_bands(tiff) != page.samplesperpixel:
        return False
    # GDAL and tifffile call any fourth band alpha, be it infrared, so theirs is kept as a band.
    may_have_alpha = not (tiff.is_geotiff or tiff.is_shaped) and page.dtype.kind == "u"
    alphas = sum(map(bool, page.extrasamples)) if may_have_alpha else 0
    if page.photometric in _COLOURS:
        return page.samplesperpixel == _COLOURS[page.photometric] + min(alphas, 1)
    return page.bitspersample <= 8 and len(page.extrasamples) == alphas  # a palette, CMYK, Lab


def _plane(stack: Any) -> tuple[int, int]:
    return stack.shape[stack.axes.index("Y")], stack.shape[stack.axes.index("X")]


def _count_bands(tiff: tifffile.TiffFile) -> int:
    return sum(stack.size // math.prod(_plane(stack)) for stack in _stacks(tiff))


def _orientation(tiff: tifffile.TiffFile) -> int:
    return tiff.pages.first.tags.valueof("Orientation", 1)

"""One image or .npy file: its shape from the header, and its pixels when they are needed."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps

from collatekit import Resize
from examplekit.errors import UserError, note

MAX_VALUES = 2**28  # W × H × C: a photo of 89 megapixels, or 1448 × 1448 × 128
# Pillow knows these, but would run another program for them, or can't decode them.
_NOT_IMAGES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}


@dataclass(frozen=True)
class ImageFile:
    path: Path
    label: str
    shape: tuple[int, int, int]  # C, H, W, upright and after shrinking
    max_side: int | None

    @classmethod
    def from_header(cls, path: Path, label: str, max_side: int | None) -> "ImageFile":
        with _failure_names(path):
            width, height, channels = _array(path).shape if _is_array(path) else _image_shape(path)
        if min(width, height, channels) == 0:
            raise UserError(f"{path}: the array is empty. Remove it.")
        if width * height * channels > MAX_VALUES:
            raise _too_large(path)
        return cls(path, label, (channels, *_shrunk(height, width, max_side)), max_side)

    def identity(self) -> object:
        return self.path.name, self.path.stat().st_size, self.label, self.shape

    def load(self) -> np.ndarray:
        """[W, H, C], float32. Integers of 8 bits, and images of 16, are scaled to 0..1."""
        with _failure_names(self.path), np.errstate(over="ignore"):
            stored = _array(self.path) if _is_array(self.path) else _image(self.path)
            pixels = np.array(stored, dtype=np.float32)
        if stored.dtype == np.uint8:
            pixels /= 255
        elif not np.abs(pixels).max() < 1e15:  # also true of NaN; the model squares its input
            raise UserError(
                f"{self.path}: holds NaN, infinity or values beyond ±1e15. Replace them."
            )
        size = _shrunk(pixels.shape[0], pixels.shape[1], self.max_side)
        if size == pixels.shape[:2]:
            return pixels
        return Resize(size)([torch.from_numpy(pixels).permute(2, 0, 1)])[0].permute(1, 2, 0).numpy()


def is_readable(path: Path) -> bool:
    return _is_array(path) or path.suffix.lower() in _formats()


@cache
def _formats() -> dict[str, str]:
    known = Image.registered_extensions()
    return {
        suffix: name for suffix, name in known.items() if name in Image.OPEN.keys() - _NOT_IMAGES
    }


@cache
def _formats_to_try(suffix: str) -> list[str]:
    """The suffix's own first, which saves time. The others are for files that are misnamed."""
    own = _formats().get(suffix)
    return sorted(set(_formats().values()), key=lambda name: (name != own, name))


def _is_array(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def _shrunk(first: int, second: int, max_side: int | None) -> tuple[int, int]:
    scale = min(1, (max_side or math.inf) / max(first, second))
    return max(1, round(first * scale)), max(1, round(second * scale))


def _array(path: Path) -> np.ndarray:
    array = np.lib.format.open_memmap(path, mode="r")  # reads the header only, and never unpickles
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf":
        raise UserError(
            f"{path}: holds {array.dtype} of shape {list(array.shape)}. Save real numbers of "
            "shape W×H×C, or W×H for one channel."
        )
    return np.atleast_3d(array)


def _open(path: Path) -> Image.Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_VALUES comes first
        return Image.open(path, formats=_formats_to_try(path.suffix.lower()))


def _image_shape(path: Path) -> tuple[int, int, int]:
    with _open(path) as image:
        if image.format != "MPO" and getattr(image, "is_animated", False):
            note(f"{path}: has several frames, and only the first is read")
        # The base class's getexif, because PNG's own decodes the image. TIFF sizes come upright.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        turned = orientation in (5, 6, 7, 8) and image.format != "TIFF"
        return (image.height, image.width, 3) if turned else (image.width, image.height, 3)


def _image(path: Path) -> np.ndarray:
    with _open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)  # which also decodes it
    if image.mode.startswith(("I", "F")):  # convert("RGB") would clip these at 255
        grey = np.asarray(image, dtype=np.float32) / (1 if image.mode == "F" else 65535)
        return np.repeat(grey.T[..., None], 3, axis=2)
    if image.has_transparency_data:  # on white, as a viewer shows it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB")).transpose(1, 0, 2)


def _too_large(path: Path) -> UserError:
    return UserError(f"{path}: past the limit of {MAX_VALUES:,} values (W×H×C). Shrink it.")


@contextmanager
def _failure_names(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Image.DecompressionBombError:
        raise _too_large(path) from None
    except Exception as error:  # each decoder fails in its own way
        raise UserError(f"{path}: can't be read ({error}). Replace it, or remove it.") from None

"""One image or .npy file: its shape from the header, and its pixels when they are needed."""

import errno
import math
import re
import struct
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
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
_NOT_THE_FILES_FAULT = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EACCES


@dataclass(frozen=True)
class ImageFile:
    path: Path
    label: str
    shape: tuple[int, int, int]  # C, H, W, upright and after shrinking
    max_side: int | None
    channels_first: bool = False  # for an array
    caveat: str = ""  # what the user should know of how it is read

    @classmethod
    def from_header(
        cls, path: Path, label: str, max_side: int | None, channels_first: bool = False
    ) -> "ImageFile":
        with _failure_names(path):
            is_array = _is_array(path)
            shape, caveat = (_array(path, channels_first).shape, "") if is_array else _header(path)
        width, height, channels = shape
        if min(width, height, channels) == 0:
            raise UserError(f"{path}: the array is empty. Remove it.")
        if width * height * channels > MAX_VALUES:
            raise _too_large(path)
        shrunk = channels, *_shrunk(height, width, max_side)
        return cls(path, label, shrunk, max_side, channels_first, caveat)

    def identity(self) -> object:
        return self.path.name, self.path.stat().st_size, self.label, self.shape

    def content(self) -> object:
        return self.identity(), zlib.crc32(self.path.read_bytes())

    def load(self) -> np.ndarray:
        """[W, H, C], float32. Integers of 8 bits, and images of 16, are scaled to 0..1."""
        with _failure_names(self.path), np.errstate(over="ignore"):
            is_array = _is_array(self.path)
            stored = _array(self.path, self.channels_first) if is_array else _image(self.path)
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
        [small] = Resize(size)([torch.from_numpy(pixels).permute(2, 0, 1)])
        # A copy: in a worker, a rule writes to shared memory, which holds a file descriptor.
        return small.permute(1, 2, 0).numpy().copy()


def note_caveats(images: Iterable[ImageFile]) -> None:
    paths = defaultdict(list)
    for image in images:
        paths[image.caveat].append(image.path)
    for caveat, (first, *more) in paths.items():
        if caveat:
            note(f"{first}{f' and {len(more):,} more' * bool(more)}: {caveat}")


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


def _array(path: Path, channels_first: bool) -> np.ndarray:
    array = np.lib.format.open_memmap(path, mode="r")  # reads the header only, and never unpickles
    if array.ndim not in (2, 3) or array.dtype.kind not in "biuf":
        raise UserError(
            f"{path}: holds {array.dtype} of shape {list(array.shape)}. Save real numbers of "
            "shape W×H×C, or W×H for one channel."
        )
    return np.atleast_3d(array.T if channels_first else array)


@contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    # Given a path, Pillow maps an uncompressed TIFF into memory, and then turns it wrongly.
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_VALUES comes first
        yield Image.open(file, formats=_formats_to_try(path.suffix.lower()))


def _header(path: Path) -> tuple[tuple[int, int, int], str]:
    """The upright W, H and C, and any caveat."""
    with _open(path) as image:
        stored = repr([tile[3] for tile in getattr(image, "tile", ())])  # the decoder's settings
        caveat = ""
        if image.format != "MPO" and getattr(image, "is_animated", False):
            caveat = "has several frames, and only the first is read"
        elif image.mode == "F" or (image.mode == "I" and re.search(r"I;32|I;16S|'I'", stored)):
            caveat = "holds floats or signed integers, which may lie outside 0..1"
        elif not image.mode.startswith("I") and re.search(r";16[BLN]|65535", stored):
            caveat = "has 16 bits in colour, of which 8 are read. A .npy file would keep all"
        # PNG's own getexif decodes the image, in case that the tag follows the pixels.
        is_late = image.format == "PNG" and _has_chunks_after_pixels(path)
        exif = image.getexif() if is_late else Image.Image.getexif(image)
        turned = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        turned &= image.format != "TIFF"  # whose size comes upright
        return (*(image.size[::-1] if turned else image.size), 3), caveat


def _has_chunks_after_pixels(png: Path) -> bool:
    with png.open("rb") as file:
        file.seek(8)
        kinds = []
        while len(head := file.read(8)) == 8 and head[4:] != b"IEND":
            kinds.append(head[4:])
            file.seek(struct.unpack(">I", head[:4])[0] + 4, 1)
    return kinds[-1] != b"IDAT"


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
        if isinstance(error, MemoryError) or getattr(error, "errno", 0) in _NOT_THE_FILES_FAULT:
            raise
        why = "no known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise UserError(f"{path}: can't be read ({why}). Replace it, or remove it.") from None

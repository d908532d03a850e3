"""One image file of any format: its shape from the header, and its pixels when they are needed."""

import errno
import math
import pickle
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from collatekit import Resize
from examplekit.errors import UserError
from examplekit.older_runs import is_older_run

from . import arrays, pictures, tiffs

MAX_VALUES = 2**28  # W × H × C: a photo of 89 megapixels, or 1448 × 1448 × 128
OTHER_FORMATS = "Convert other formats, such as .mat and HDF5, to .npy files with numpy.save."
_WHITE = {"uint8": 255, "uint16": 65535}  # values of these types are scaled to 0..1
_NOT_THE_FILES_FAULT = errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EACCES


class DamagedImage(UserError):
    """The file holds nothing usable."""


@dataclass(frozen=True)
class ImageFile:
    path: Path
    label: str
    shape: tuple[int, int, int]  # C, H, W, upright and after shrinking
    max_side: int | None
    channels_first: bool = False  # for an array
    is_scaled: bool = True  # to 0..1, rather than left as it is stored
    # An older run had Pillow's first page of a TIFF, 8 bits of colour, and uint16 arrays unscaled.
    older: bool = False

    @classmethod
    def from_header(
        cls, path: Path, label: str, max_side: int | None, channels_first: bool = False
    ) -> "ImageFile":
        older = is_older_run()
        with _failure_names(path):
            if is_array(path):
                array = arrays.read_array(path, channels_first)
                shape, dtype = array.shape, array.dtype
            elif not older and tiffs.is_rich_tiff(path):
                shape, dtype = tiffs.header(path)
            else:
                shape, dtype = pictures.header(path, older)
        width, height, channels = shape
        if min(width, height, channels) == 0:
            raise DamagedImage(f"{path}: the array is empty. Remove it.")
        if width * height * channels > MAX_VALUES:
            raise _too_large(path)
        shrunk = channels, *_shrunk(height, width, max_side)
        return cls(path, label, shrunk, max_side, channels_first, dtype.name in _WHITE, older)

    def identity(self) -> object:
        return self.path.name, self.path.stat().st_size, self.label, self.shape

    def content(self) -> object:
        return self.identity(), zlib.crc32(self.path.read_bytes())

    def load(self) -> np.ndarray:
        """[W, H, C], float32. In any format, uint8 and uint16 are scaled to 0..1."""
        with _failure_names(self.path), np.errstate(over="ignore"):
            stored = self._stored()
            pixels = np.array(stored, dtype=np.float32)
        if stored.dtype.name in _WHITE and not (self.older and stored.dtype.name == "uint16"):
            pixels /= _WHITE[stored.dtype.name]
        elif not np.abs(pixels).max() < 1e15:  # also true of NaN; the model squares its input
            raise UserError(
                f"{self.path}: holds NaN, infinity or values beyond ±1e15. Replace them."
            )
        size = _shrunk(pixels.shape[0], pixels.shape[1], self.max_side)
        if size == pixels.shape[:2]:
            return pixels
        [small] = Resize(size, mode="bilinear", permute=(2, 0, 1))([torch.from_numpy(pixels)])
        # A copy: in a worker, a rule writes to shared memory, which holds a file descriptor.
        return small.permute(1, 2, 0).numpy().copy()

    def _stored(self) -> np.ndarray:
        if is_array(self.path):
            return arrays.read_array(self.path, self.channels_first)
        if not self.older and tiffs.is_rich_tiff(self.path):
            return tiffs.pixels(self.path).swapaxes(0, 1)
        return pictures.pixels(self.path, self.older).swapaxes(0, 1)


def is_array(path: Path) -> bool:
    return path.suffix.lower() in arrays.SUFFIXES


def is_readable(path: Path) -> bool:
    array_suffixes = [".npy"] if is_older_run() else arrays.SUFFIXES
    return path.suffix.lower() in array_suffixes or path.suffix.lower() in pictures.formats()


def _shrunk(first: int, second: int, max_side: int | None) -> tuple[int, int]:
    scale = min(1, (max_side or math.inf) / max(first, second))
    return max(1, round(first * scale)), max(1, round(second * scale))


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
        if isinstance(error, Image.UnidentifiedImageError):
            why = "no known format"
        elif isinstance(error, pickle.UnpicklingError):  # torch's message advises running its code
            why = "it is no plain tensor"
        else:
            why = str(error)
        raise DamagedImage(
            f"{path}: can't be read ({why}). Replace it with an image or a .npy file, or remove it."
        ) from None

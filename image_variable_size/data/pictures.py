"""An ordinary picture, read with Pillow: upright, in RGB, and laid on white."""

import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, ImageOps

from examplekit.errors import UserError

# Pillow knows these, but would run another program for them, or can't decode them.
_NOT_IMAGES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}


@cache
def formats() -> dict[str, str]:
    """Pillow's name for each suffix."""
    known = Image.registered_extensions()
    return {
        suffix: name for suffix, name in known.items() if name in Image.OPEN.keys() - _NOT_IMAGES
    }


def header(path: Path, older: bool) -> tuple[tuple[int, int, int], np.dtype[Any]]:
    """The upright W, H and C, and a type that says whether the values are floats."""
    with _open(path) as image:
        # A camera's MPO is one photo with previews, a PSD one picture with its layers, and
        # a TIFF that comes here has only thumbnails beside its picture.
        has_extras = image.format in ("MPO", "PSD", "TIFF")
        if getattr(image, "is_animated", False) and not (has_extras or older):
            raise UserError(
                f"{path}: has several frames. Save the one to use, or all of them as the pages "
                "of a TIFF, which become channels."
            )
        # PNG's own getexif decodes the image, in case that the tag follows the pixels.
        is_late = image.format == "PNG" and _has_chunks_after_pixels(path)
        exif = image.getexif() if is_late else Image.Image.getexif(image)
        turned = exif.get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        turned &= image.format != "TIFF"  # whose size comes upright
        width, height = image.size[::-1] if turned else image.size
        return (width, height, 3), np.dtype("float32" if image.mode == "F" else "uint8")


def pixels(path: Path, older: bool) -> np.ndarray:
    """[H, W, 3]. An older run had 16-bit colour at 8 bits."""
    with _open(path) as image:
        if not older and (deep := _deep_colour(path, image)) is not None:
            return as_rgb(upright(deep, image.getexif().get(ExifTags.Base.Orientation, 1)))
        ImageOps.exif_transpose(image, in_place=True)  # which also decodes it
    if image.mode.startswith(("I", "F")):  # convert("RGB") would clip these at 255
        grey = np.asarray(image, dtype=np.float32) / (1 if image.mode == "F" else 65535)
        return as_rgb(grey[..., None])
    if image.has_transparency_data:  # on white, as a viewer shows it
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def upright(image: np.ndarray, orientation: int) -> np.ndarray:
    """Turn and mirror [H, W, ...] as an EXIF orientation of 1 to 8 says."""
    if orientation in (5, 6, 7, 8):
        image = image.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        image = image[:, ::-1]
    if orientation in (3, 4, 7, 8):
        image = image[::-1]
    return image


def as_rgb(image: np.ndarray) -> np.ndarray:
    """[H, W, 3] from grey or colour, each with or without alpha."""
    if image.shape[2] in (2, 4):
        white = np.iinfo(image.dtype).max
        colour, opacity = image[..., :-1], image[..., -1:] / white
        image = (colour * opacity + white * (1 - opacity)).round().astype(image.dtype)
    return np.broadcast_to(image, (*image.shape[:2], 3))


def _deep_colour(path: Path, image: Image.Image) -> np.ndarray | None:
    """The pixels [H, W, C] of a colour image that has more than the 8 bits that Pillow keeps."""
    if image.mode not in ("RGB", "RGBA"):
        return None
    if image.format == "JPEG2000":  # whose depth Pillow doesn't tell
        decoded = imagecodecs.jpeg2k_decode(path.read_bytes())
        return decoded if decoded.dtype == np.uint16 else None
    for decoder, _, offset, settings in getattr(image, "tile", ()):
        if image.format == "PNG" and settings.endswith(";16B"):
            return imagecodecs.png_decode(path.read_bytes())
        if decoder == "ppm" and (white := settings[-1]) > 255:
            values = np.fromfile(path, ">u2", 3 * image.width * image.height, offset=offset)
            return values.reshape(image.height, image.width, 3) / white
        if image.format in ("PPM", "SGI") and re.search("16|65535", repr((decoder, settings))):
            raise UserError(f"{path}: has 16 bits in colour. Save it as PNG or TIFF to keep them.")
    return None


@contextmanager
def _open(path: Path) -> Iterator[Image.Image]:
    # Given a path, Pillow maps an uncompressed TIFF into memory, and then turns it wrongly.
    with path.open("rb") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # MAX_VALUES comes first
        yield Image.open(file, formats=_formats_to_try(path.suffix.lower()))


@cache
def _formats_to_try(suffix: str) -> list[str]:
    """The suffix's own first, which saves time. The others are for files that are misnamed."""
    own = formats().get(suffix)
    return sorted(set(formats().values()), key=lambda name: (name != own, name))


def _has_chunks_after_pixels(png: Path) -> bool:
    with png.open("rb") as file:
        file.seek(8)
        kinds = []
        while len(head := file.read(8)) == 8 and head[4:] != b"IEND":
            kinds.append(head[4:])
            file.seek(struct.unpack(">I", head[:4])[0] + 4, 1)
    return kinds[-1] != b"IDAT"

"""Palette images, whose pixels are indices: classes in a label map, but colours in a picture."""

from typing import Any

from .errors import Place
from .records import is_from

PALETTE_FIX = (
    "for a picture, return image.convert('RGB') from __getitem__. For a label map, whose indices "
    "are the classes, return np.array(image)"
)


def has_palette(value: Any) -> bool:
    return is_from(type(value), "PIL.Image", "Image") and value.mode in ("P", "PA")


def check_palettes(images: list[tuple[int, Any]], wants_indices: bool, place: Place) -> None:
    """Refuse to take colours for indices. Each image comes with its sample's position."""
    seen: dict[
        int, tuple[int, list[int]]
    ] = {}  # by index: the first sample with it, and its colour
    for position, image in images:
        palette = image.getpalette() or []
        for index, pixels in enumerate(image.histogram()[:256]):
            colour = palette[3 * index : 3 * index + 3]
            if not (pixels and colour):
                continue
            if not wants_indices and colour != [index] * 3:  # a grey is its own index
                raise place.error(
                    f"{place.name(position)} is a palette image, whose pixels are indices and not "
                    "colours.",
                    f"{PALETTE_FIX}, or use a rule for classes: Pad with a value, Resize with "
                    'mode="nearest", or any with dtype=torch.int64.',
                )
            first, first_colour = seen.setdefault(index, (position, colour))
            if colour != first_colour:
                raise place.error(
                    f"index {index} is the colour {first_colour} in the palette of "
                    f"{place.name(first)}, but {colour} in that of {place.name(position)}.",
                    f"{PALETTE_FIX}.",
                )

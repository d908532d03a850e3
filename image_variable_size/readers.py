"""Find the images in a folder per class."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from examplekit.errors import UserError, note, report_skipped
from examplekit.splits import find_splits, visible_entries

from .image_files import ImageFile, is_readable

LARGE_SIDE = 512


@dataclass(kw_only=True)
class ReaderArgs:
    max_side: int | None = None
    """Shrink images whose longer side is above this many pixels, keeping their proportions."""


def read_images(path: Path, args: ReaderArgs) -> dict[str, list[ImageFile]]:
    """The images in each split that `path` has. Only their headers are read."""
    found = {split: _read_split(place, args) for split, place in find_splits(path).items()}
    images = [image for split in found.values() for image in split]
    usual = Counter(image.shape[0] for image in images).most_common(1)[0][0]
    require_channels(images, usual, "most images have")
    largest = max(images, key=lambda image: max(image.shape[1:]))
    if max(largest.shape[1:]) > LARGE_SIDE and args.max_side is None:
        _, height, width = largest.shape
        note(f"{largest.path} is {width}×{height}. If that is too slow or large, use --max-side.")
    return found


def require_channels(images: list[ImageFile], channels: int, whose: str) -> None:
    for image in images:
        if image.shape[0] != channels:
            raise UserError(
                f"{image.path}: has {image.shape[0]} channel(s), but {whose} {channels}. Convert "
                "it, or remove it. An array must be W×H×C, with the channels last."
            )


def _read_split(folder: Path, args: ReaderArgs) -> list[ImageFile]:
    layout = "Put the images in a folder per class, as in cats/1.png and dogs/1.png."
    if not folder.is_dir():
        raise UserError(f"{folder} is a file. If it is an archive, unpack it. {layout}")
    images, problems, others = [], [], Counter[str]()
    for path in _files(folder, ()):
        label, *below = path.relative_to(folder).parts
        if not is_readable(path):
            others[path.suffix.lower() or "no extension"] += 1
        elif not below:
            problems.append(f"{path}: is in no class's folder. Move it into one.")
        else:
            try:
                images.append(ImageFile.from_header(path, label, args.max_side))
            except UserError as error:
                problems.append(str(error))
    report_skipped(problems, "image")
    if others:
        note(f"{folder}: ignored {others.total()} other file(s): {', '.join(sorted(others))}")
    if not images:
        raise UserError(f"{folder} holds no usable image. {layout}")
    return images


def _files(folder: Path, above: tuple[str, ...]) -> Iterator[Path]:
    real = os.path.realpath(folder)
    if real in above:
        raise UserError(f"{folder} links to a folder that it lies in. Remove the link.")
    for entry in visible_entries(folder):
        yield from _files(entry, (*above, real)) if entry.is_dir() else [entry]

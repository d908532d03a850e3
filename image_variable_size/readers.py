"""Read the headers of a data set's images, and check that they go together."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from examplekit.errors import UserError, note, report_skipped

from .image_files import ImageFile, note_caveats
from .label_tables import read_labels
from .layout import LAYOUT, find_labels

LARGE_SIDE = 512


@dataclass(kw_only=True)
class ReaderArgs:
    max_side: int | None = None
    """Shrink images whose longer side is above this many pixels, keeping their proportions."""
    channels_first: bool = False
    """The .npy files are C×H×W, and not W×H×C."""
    file_column: str | None = None
    """In a table of labels, the column of file names, by name or by number."""
    label_column: str | None = None
    """The same for the labels."""
    encoding: str | None = None
    """That table's encoding, such as cp1252, if it isn't UTF-8, UTF-16 or UTF-32."""


def read_images(path: Path, args: ReaderArgs) -> dict[str, list[ImageFile]]:
    """The images in each split that `path` has. Only their headers are read."""
    columns, problems = (args.file_column, args.label_column), list[str]()
    read_table = partial(read_labels, columns=columns, encoding=args.encoding)
    labels = find_labels(path, read_table, problems)
    found = {split: _read_headers(files, args, problems) for split, files in labels.items()}
    report_skipped(problems, "image")
    if empty := [split for split, images in found.items() if not images]:
        raise UserError(f"{path} holds no usable image for {empty[0]}. {LAYOUT}")
    images = [image for split in found.values() for image in split]
    usual = Counter(image.shape[0] for image in images).most_common(1)[0][0]
    require_channels(images, usual, "most images have")
    note_caveats(images)
    arrays = {image.shape for image in images if image.path.suffix.lower() == ".npy"}
    widths = {shape[2] for shape in arrays}
    if len(widths) == 1 and (len(arrays) > 1 or min(widths) < usual) and not args.channels_first:
        note(
            f"every array is read as {min(widths)} pixels wide, with {usual} channels. If they are "
            "C×H×W, add --channels-first."
        )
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
                "it, or remove it. Arrays are W×H×C, or C×H×W with --channels-first."
            )


def _read_headers(
    labels: dict[Path, str], args: ReaderArgs, problems: list[str]
) -> list[ImageFile]:
    images = []
    for path, label in labels.items():
        try:
            images.append(ImageFile.from_header(path, label, args.max_side, args.channels_first))
        except UserError as error:
            problems.append(str(error))
    return images

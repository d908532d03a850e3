"""Read the headers of a data set's images, and check that they go together."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from examplekit.errors import UserError, note, report_skipped
from examplekit.older_runs import is_older_run, refuse

from .image_files import DamagedImage, ImageFile, is_array
from .label_tables import TableOptions
from .layout import LAYOUT, Labels, find_labels

LARGE_SIDE = 512
FAR_FROM_SCALED = 2  # resampled floats may overshoot 1 a little


@dataclass(kw_only=True)
class ReaderArgs:
    max_side: int | None = None
    """Shrink images whose longer side is above this many pixels, keeping their proportions."""
    channels_first: bool = False
    """The arrays (.npy, .npz or .pt) are C×H×W, and not W×H×C."""
    file_column: str | None = None
    """In a table of labels, the column of file names, by name or by number."""
    label_column: str | None = None
    """The same for the labels."""
    encoding: str | None = None
    """That table's encoding, such as cp1252, if it isn't UTF-8, UTF-16 or UTF-32."""


def read_images(path: Path, args: ReaderArgs) -> dict[str, list[ImageFile]]:
    """The images in each split that `path` has. Their pixels are loaded later."""
    problems: list[str] = []
    options = TableOptions(args.file_column, args.label_column, args.encoding)
    labels = find_labels(path, options, problems)
    if not is_older_run():  # a Mac stores an accent apart from its letter
        for files in labels.values():
            files.update({file: unicodedata.normalize("NFC", files[file]) for file in files})
    found = {split: _read_headers(files, args, problems) for split, files in labels.items()}
    report_skipped(problems, "image")
    if empty := [split for split, images in found.items() if not images]:
        raise UserError(f"{path} holds no usable image for {empty[0]}. {LAYOUT}")
    images = [image for split in found.values() for image in split]
    usual = Counter(image.shape[0] for image in images).most_common(1)[0][0]
    require_channels(images, usual, "most images have")
    _require_one_scale(images)
    _require_sound_classes(labels, found)
    if not args.channels_first:
        _check_axes([image for image in images if is_array(image.path)], usual)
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
                "it, or remove it. Arrays are W×H×C, or C×H×W with --channels-first. A TIFF's "
                "pages and bands are its channels."
            )


def _read_headers(
    labels: dict[Path, str], args: ReaderArgs, problems: list[str]
) -> list[ImageFile]:
    images = []
    for path, label in labels.items():
        try:
            images.append(ImageFile.from_header(path, label, args.max_side, args.channels_first))
        except DamagedImage as error:
            problems.append(str(error))
        except UserError as error:
            refuse(str(error))
    return images


def _check_axes(arrays: list[ImageFile], channels: int) -> None:
    """Arrays of one width may be C×H×W, as torch has them, and not W×H×C."""
    heights, widths = ({image.shape[dim] for image in arrays} for dim in (1, 2))
    if len(widths) != 1:
        return
    [width] = widths
    reading = f"every array would be {width} pixels wide, with {channels} channels"
    if width in (1, 3) and heights != widths and channels >= 16:  # grey or colour, evidently
        refuse(
            f"{arrays[0].path}: as W×H×C, {reading}. Add --channels-first for C×H×W. If they are "
            "that narrow, transpose them first."
        )
    elif len(heights) > 1 or width < channels:
        note(f"as W×H×C, {reading}. If they are C×H×W, add --channels-first.")


def _require_one_scale(images: list[ImageFile]) -> None:
    """Floats and other integers are left as they are, so they may not fit the scaled images."""
    scaled = next((image for image in images if image.is_scaled), None)
    if scaled is None:
        return
    for image in images:
        if not image.is_scaled and (peak := abs(image.load()).max()) > FAR_FROM_SCALED:
            refuse(
                f"{image.path}: has values of up to {peak:g}, but {scaled.path} is scaled to 0..1. "
                "Scale it likewise, or save it as uint8 or uint16."
            )
            return


def _require_sound_classes(labels: dict[str, Labels], found: dict[str, list[ImageFile]]) -> None:
    classes = {split: {image.label for image in images} for split, images in found.items()}
    spellings: dict[str, str] = {}
    for label in sorted(set().union(*classes.values())):
        if (other := spellings.setdefault(_plain_spelling(label), label)) != label:
            refuse(
                f"The labels {other!r} and {label!r} would be two classes. Spell them alike, or "
                "rename one if they do differ."
            )
    for split, own in classes.items():
        for label in sorted(set(labels[split].values()) - own):
            file = next(file for file in labels[split] if labels[split][file] == label)
            refuse(
                f"No {split} image of class {label} can be read, as with {file}. Replace those "
                "files, or remove the class."
            )
        if not own & classes["train"]:
            refuse(
                f"The {split} split has classes such as {min(own)!r}, and none is a training "
                f"class, such as {min(classes['train'])!r}. Label all splits in the same way."
            )


def _plain_spelling(label: str) -> str:
    """The same for CAT and cat, for sea_lion and sea lion, and for 7, 007 and 7.0."""
    text = " ".join(unicodedata.normalize("NFKC", label).casefold().replace("_", " ").split())
    number = re.fullmatch(r"0*(\d+)(?:\.0+)?", text)
    return number[1] if number else text

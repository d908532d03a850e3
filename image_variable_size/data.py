"""The dataset: samples {"x": [W, H, C], "y": class}, each image of another size."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import tyro
from torch.utils.data import Dataset

from examplekit.args import TrainArgs, parse, require_at_least
from examplekit.errors import UserError, note, printable, run_command
from examplekit.resuming import make_splits
from examplekit.splits import Splits
from image_variable_size.image_files import ImageFile
from image_variable_size.readers import ReaderArgs, read_images
from image_variable_size.synthetic import Patch, synthetic_splits

Source = ImageFile | Patch

SHOWN_CLASSES = 20


class ImageDataset(Dataset[dict[str, Any]]):
    def __init__(self, images: Sequence[Source], classes: Sequence[str]) -> None:
        self.images = images
        class_index = {name: index for index, name in enumerate(classes)}
        self.labels = [class_index[image.label] for image in images]
        self.sizes = [image.shape[1:] for image in images]  # known without loading any pixels

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"x": torch.from_numpy(self.images[index].load()), "y": self.labels[index]}


@dataclass
class DataArgs(ReaderArgs, TrainArgs):
    """The flags that every example trains with, and this one's reader's."""


def load_splits(args: DataArgs) -> Splits[Source]:
    def read() -> dict[str, Any]:
        return read_images(Path(args.data), args) if args.data else synthetic_splits()

    return make_splits(args, read, input_of=_hash_of_pixels)


def _hash_of_pixels(image: Source) -> object:
    """The same for copies under another name, in another format or with other metadata."""
    return image.shape, hashlib.sha256(image.load().tobytes()).digest()


def class_names(splits: Splits[Source]) -> list[str]:
    trained = {image.label for image in splits.train}
    classes = sorted(trained | {image.label for image in splits.validation + splits.test})
    if len(classes) < 2:
        raise UserError(f"There is only one class, {classes[0]}. Give a folder for each of two.")
    shown = classes if len(classes) <= SHOWN_CLASSES else [*classes[:SHOWN_CLASSES], "..."]
    print(printable(f"classes: {', '.join(shown)}"))
    if len(trained) < len(classes):
        note(f"no training image is of class {', '.join(c for c in classes if c not in trained)}")
    return classes


@dataclass
class Args(ReaderArgs):
    """Show what the reader makes of a folder: one JSON line per image."""

    path: tyro.conf.Positional[Path]
    """A folder per class or a table of labels, for all images or for each split."""


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(Args, argv)
    require_at_least(args, max_side=1)
    for images in read_images(args.path, args).values():
        for image in images:
            shape = image.load().shape[::-1]  # decoded, so that a damaged file shows up here
            line = {"path": str(image.path), "label": image.label, "shape": shape}
            print(printable(json.dumps(line, ensure_ascii=False)))


if __name__ == "__main__":
    run_command(main)

"""The dataset: samples {"x": [W, H, C], "y": class}, each image of another size."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from examplekit.args import TrainArgs
from examplekit.errors import UserError, note, printable
from examplekit.resuming import make_splits
from examplekit.splits import Splits

from .image_files import ImageFile
from .readers import ReaderArgs, read_images
from .synthetic import Patch, synthetic_splits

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

"""Train a conv net on images of different sizes: padded, resized, or one at a time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.transforms.v2.functional import resize

from collatekit import Collate, Pad, Padded
from examplekit.args import TrainArgs, parse_training, require_at_least
from examplekit.batching import batch_sampler, per_sample
from examplekit.errors import note, run_command
from examplekit.loop import Task, View
from examplekit.run import Run
from examplekit.splits import Splits, complete
from image_variable_size.collate import collate as plain_collate
from image_variable_size.data import ImageDataset, Source, class_names
from image_variable_size.readers import ReaderArgs, read_images
from image_variable_size.stock import make_model
from image_variable_size.synthetic import synthetic_splits


@dataclass
class Args(ReaderArgs, TrainArgs):
    """Train a conv net on images that each have another size."""

    example = "image_variable_size"

    strategy: Literal["pad", "resize", "per-sample"] = "pad"
    """Pad and mask, resize to one size, or run one image at a time and add up the gradients."""
    model: str | None = None
    """A torchvision conv net, such as resnet18, run through masked(). Default: model.py."""
    size: int = 48
    """The side that --strategy resize brings every image to."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, max_side=1, size=1)
        self.require_default_strategy_for_plain(self.strategy, "pad")
        if self.model and self.strategy == "per-sample":
            note("per-sample gives a stock net's BatchNorm one image at a time, which misleads it")


def channels_first(images: list[Tensor]) -> list[Tensor]:
    return [image.permute(2, 1, 0) for image in images]  # [W, H, C] -> [C, H, W]


def padded(images: list[Tensor]) -> Padded:
    return Pad(dims=(-2, -1))(channels_first(images))


def resized(images: list[Tensor], size: int) -> Tensor:
    return torch.stack([resize(image, [size, size]) for image in channels_first(images)])


def make_collate(strategy: str, size: int) -> Collate:
    rules = {"pad": padded, "resize": partial(resized, size=size), "per-sample": channels_first}
    return Collate({"x": rules[strategy]})  # type: ignore[dict-item]


def to_inputs(batch: dict[str, Any]) -> list[tuple[Tensor, Tensor | None, Tensor]]:
    """Images [B, C, H, W], real sizes and labels, for each pass through the model."""
    images, labels = batch["x"], batch["y"]
    if isinstance(images, Padded):
        return [(images.data, images.sizes, labels)]
    if isinstance(images, list):  # per-sample: batches of one, whose gradients the loop adds up
        return [(x[None], None, y[None]) for x, y in zip(images, labels, strict=True)]
    return [(images, batch.get("sizes"), labels)]  # resized, or padded by collate.py


def loss(model: nn.Module, inputs: tuple[Tensor, Tensor | None, Tensor]) -> tuple[Tensor, int]:
    images, sizes, labels = inputs
    logits = model(images, sizes)
    return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=0.1), len(labels)


def classify(model: nn.Module, loader: DataLoader[Any]) -> list[int]:
    """The class of each image, in the dataset's order."""
    dtype = next(model.parameters()).dtype

    def run(batch: dict[str, Any]) -> list[int]:
        logits = [model(images.to(dtype), sizes) for images, sizes, _ in to_inputs(batch)]
        return torch.cat(logits).argmax(1).tolist()

    return per_sample(model, loader, run)


def evaluate(model: nn.Module, loader: Any) -> dict[str, float]:
    pairs = zip(classify(model, loader), loader.dataset.labels, strict=True)
    return {"accuracy": sum(guess == label for guess, label in pairs) / len(loader.dataset)}


def view(batch: dict[str, Any]) -> View:
    images = batch["x"]
    if "sizes" in batch:
        images = Padded(images, batch["sizes"], dims=(-2, -1))
    return {"images": images if isinstance(images, Padded) else list(images)}


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_training(Args, argv)
    run = Run(args, default_epochs=20 if args.data else 3)
    found: dict[str, Any] = read_images(Path(args.data), args) if args.data else synthetic_splits()
    splits: Splits[Source] = complete(found, args.seed, args.limit)
    classes, channels = class_names(splits), splits.train[0].shape[0]
    print(f"read {args.data or 'synthetic patches'}: {len(classes)} classes, {channels} channels")

    def loader(images: list[Source], training: bool = False) -> DataLoader[Any]:
        dataset = ImageDataset(images, classes)
        sizes = [(args.size,) * 2] * len(images) if args.strategy == "resize" else dataset.sizes
        return DataLoader(
            dataset,
            batch_sampler=batch_sampler(args, sizes, training),
            collate_fn=plain_collate if args.plain else make_collate(args.strategy, args.size),
            num_workers=args.num_workers,
            pin_memory=run.pin_memory,
        )

    model = make_model(args.model, channels, len(classes))
    train, validation = loader(splits.train, training=True), loader(splits.validation)
    setup = {name: getattr(args, name) for name in ("model", "strategy", "size", "max_side")}
    task = Task(model, train, validation, loss, evaluate, view, pieces=to_inputs)
    run.train(task, splits, setup | {"classes": classes, "channels": channels})

    [(commonest, _)] = Counter(image.label for image in splits.train).most_common(1)
    guessed = sum(image.label == commonest for image in splits.test) / len(splits.test)
    scores = {"test": run.test(loader(splits.test)), "baseline": {"accuracy": guessed}}
    run.finish(scores, baseline="the commonest class")


if __name__ == "__main__":
    run_command(main)

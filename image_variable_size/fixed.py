"""Train a conv net on images of different sizes: padded, resized, or one at a time."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import examplekit as kit
from collatekit import masked
from image_variable_size.collate import collate
from image_variable_size.data import DataArgs, ImageDataset, Source, class_names, load_splits
from image_variable_size.stock import make_model

# What is imported and not used is here for programs and pickles that name it by this module.
from image_variable_size.strategies import (  # noqa: F401 (pickled collates name these here)
    channels_first,
    make_collate,
    padded,
    resized,
    to_inputs,
    view,
)


def fit(training: kit.Training, train: DataLoader[Any], validation: DataLoader[Any]) -> None:
    for _ in training.epochs():  # those that are left, after --resume
        for batch in training.batches(train):  # on the device, with the gradients cleared
            total = torch.zeros((), device=training.device)
            for inputs in to_inputs(batch):  # the whole batch, unless --strategy is per-sample
                with training.autocast():  # with --amp
                    summed, _ = loss(training.model, inputs)
                summed.backward()
                total += summed.detach()  # .item() would wait for a GPU
            training.step(total, len(batch["y"]))  # divides by the count, clips, and updates
            training.count_padding(view(batch))
        training.end_epoch(evaluate(training.average, validation))  # saves and logs


def loss(model: nn.Module, inputs: tuple[Tensor, Tensor | None, Tensor]) -> tuple[Tensor, int]:
    images, sizes, labels = inputs
    logits = model(images, sizes)
    return F.cross_entropy(logits, labels, reduction="sum", label_smoothing=0.1), len(labels)


def likeliest(model: nn.Module, batch: dict[str, Any]) -> list[int]:
    dtype = next(model.parameters()).dtype
    logits = [model(images.to(dtype), sizes) for images, sizes, _ in to_inputs(batch)]
    return torch.cat(logits).argmax(1).tolist()


def classify(model: nn.Module, loader: DataLoader[Any]) -> list[int]:
    """The class of each image, in the dataset's order."""
    return kit.predict(model, loader, likeliest)


def evaluate(model: nn.Module, loader: Any) -> dict[str, float]:
    pairs = zip(classify(model, loader), loader.dataset.labels, strict=True)
    return {"accuracy": sum(guess == label for guess, label in pairs) / len(loader.dataset)}


@dataclass
class Args(DataArgs):
    """Train a conv net on images that each have another size."""

    example = "image_variable_size"

    strategy: Literal["pad", "resize", "per-sample"] = "pad"
    """Pad and mask, resize to one size, or run one image at a time and add up the gradients."""
    model: str | None = None
    """A torchvision conv net, such as resnet18, run through masked(). Default: model.py."""
    size: int = 48
    """The side that --strategy resize brings every image to."""
    compile: bool = False
    """Compile the --model with its masks, for training. It is meant for a GPU."""
    shapes: int = 8
    """How many padded shapes --compile fits to the images. Each is compiled once or twice."""

    def __post_init__(self) -> None:
        super().__post_init__()
        kit.require_at_least(self, max_side=1, size=1, shapes=1)
        self.require_default_strategy_for_plain(self.strategy, "pad")
        if self.model and self.strategy == "per-sample":
            kit.note("per-sample misleads a stock net's BatchNorm, which gets one image at a time")
        if self.compile and not self.model:
            raise kit.UserError("--compile is for a stock net. Add one, such as --model resnet18.")
        if self.compile and (self.plain or self.no_bucket or self.strategy == "per-sample"):
            raise kit.UserError(
                "--compile needs batches in few shapes, which --plain, --no-bucket and "
                "--strategy per-sample rule out. Drop one."
            )


def main(argv: Sequence[str] | None = None) -> None:
    args = kit.parse_training(Args, argv)
    run = kit.Run(args, default_epochs=20 if args.data else 3)
    splits = load_splits(args)
    classes, channels = class_names(splits), splits.train[0].shape[0]
    print(f"read {args.data or 'synthetic patches'}: {len(classes)} classes, {channels} channels")
    # A stock net takes collatekit's batches, whose sizes stay on the CPU.
    plain = args.plain or (args.strategy == "pad" and not args.collatekit and not args.model)

    def loader(images: list[Source], training: bool = False) -> DataLoader[Any]:
        dataset = ImageDataset(images, classes)
        sizes = [(args.size,) * 2] * len(images) if args.strategy == "resize" else dataset.sizes
        count = args.shapes if args.compile and training else None
        sampler = kit.batch_sampler(args, sizes, training, shapes=count)  # similar sizes together
        shapes = getattr(sampler, "shapes", None)
        return DataLoader(
            dataset,
            batch_sampler=sampler,
            collate_fn=collate if plain else make_collate(args.strategy, args.size, shapes),
            num_workers=args.num_workers,
            pin_memory=run.pin_memory,
        )

    model = make_model(args.model, channels, len(classes))  # model.py's, unless --model is given
    train, validation = loader(splits.train, training=True), loader(splits.validation)
    setup = {name: getattr(args, name) for name in ("model", "strategy", "size", "max_side")}
    setup |= {"classes": classes, "channels": channels, "channels_first": args.channels_first}
    training = run.start(model, splits, setup)
    if args.compile:  # the copy that is evaluated stays uncompiled, and takes any shape
        training.model.net = masked(training.model.net, compile=True)
    fit(training, train, validation)

    test = evaluate(training.best_model(), loader(splits.test))
    [(commonest, _)] = Counter(image.label for image in splits.train).most_common(1)
    guessed = sum(image.label == commonest for image in splits.test) / len(splits.test)
    run.show_batch(view(kit.ordinary_batch(train)))
    run.finish({"test": test, "baseline": {"accuracy": guessed}}, baseline="the commonest class")


if __name__ == "__main__":
    kit.run_command(main)

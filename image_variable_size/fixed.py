"""Train the conv net of model.py on padded batches of images of similar size.

python -m image_variable_size.fixed                  # on synthetic data, in half a minute
python -m image_variable_size.fixed --data photos    # on a folder per class
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import examplekit as kit
from collatekit import BucketBatchSampler
from image_variable_size import strategies
from image_variable_size.collate import collate
from image_variable_size.data import ImageDataset, class_names, load_splits
from image_variable_size.model import MaskedConvNet
from image_variable_size.stock import StockNet


@dataclass
class Args(strategies.StrategyArgs):
    """Train a conv net on images that each have another size."""

    example = "image_variable_size"


def make_loader(dataset: ImageDataset, args: Args, training: bool = False) -> DataLoader[Any]:
    if strategies.is_asked_for(args):
        return strategies.make_loader(dataset, args, training)
    rank, world_size = kit.rank_and_world_size(training)  # 0 and 1, unless under torchrun
    sampler = BucketBatchSampler(
        dataset.sizes,  # images of similar size share a batch, so that little is padded
        batch_size=args.batch_size,
        budget=kit.budget(args, dataset.sizes),  # the most padded pixels in a batch, or None
        shuffle=training,
        seed=args.seed,
        rank=rank,
        world_size=world_size,
    )
    return DataLoader(
        dataset,
        batch_sampler=sampler,
        collate_fn=collate,
        num_workers=args.num_workers,
        pin_memory=args.pin_memory,
    )


def loss(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, int]:
    """The loss summed over the images, and their number."""
    logits = model(batch["x"], batch["sizes"])  # [B, classes]
    return F.cross_entropy(logits, batch["y"], reduction="sum", label_smoothing=0.1), len(logits)


def fit(training: kit.Training, train: DataLoader[Any], validation: DataLoader[Any]) -> None:
    for _ in training.epochs():  # those that are left, after --resume
        for batch in training.batches(train):  # on the device, with the gradients cleared
            with training.autocast():  # with --amp
                total, count = loss(training.model, batch)
            total.backward()
            training.step(total, count)  # divides by the count, clips, and calls optimizer.step()
            training.count_padding(strategies.view(batch))
        training.end_epoch(evaluate(training.average, validation))  # saves and logs


def evaluate(model: nn.Module, loader: Any) -> dict[str, float]:
    def likeliest(model: nn.Module, batch: dict[str, Tensor]) -> list[int]:
        return model(batch["x"], batch["sizes"]).argmax(1).tolist()

    guesses = kit.predict(model, loader, likeliest)  # in the dataset's order
    pairs = zip(guesses, loader.dataset.labels, strict=True)
    return {"accuracy": sum(guess == label for guess, label in pairs) / len(guesses)}


def main(argv: Sequence[str] | None = None) -> None:
    args = kit.parse_training(Args, argv)
    run = kit.Run(args, default_epochs=20 if args.data else 3)
    splits = load_splits(args)
    classes, channels = class_names(splits), splits.train[0].shape[0]
    print(f"read {args.data or 'synthetic patches'}: {len(classes)} classes, {channels} channels")
    train = make_loader(ImageDataset(splits.train, classes), args, training=True)
    validation = make_loader(ImageDataset(splits.validation, classes), args)
    test = make_loader(ImageDataset(splits.test, classes), args)

    model: nn.Module
    if args.model is None:
        model = MaskedConvNet(channels, len(classes))
    else:
        model = StockNet(args.model, channels, len(classes))
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=0.1, fused=True)

    # What predict.py needs, to build the model and to read images as in this run.
    setup = {name: getattr(args, name) for name in ("model", "strategy", "size", "max_side")}
    setup |= {"classes": classes, "channels": channels, "channels_first": args.channels_first}
    training = run.start(model, splits, setup, optimizer)
    if args.compile:  # the copy that is evaluated stays uncompiled, and takes any shape
        training.model.compile_masked()
    fit(training, train, validation)

    [(commonest, _)] = Counter(image.label for image in splits.train).most_common(1)
    guessed = sum(image.label == commonest for image in splits.test) / len(splits.test)
    scores = {"test": evaluate(training.best_model(), test), "baseline": {"accuracy": guessed}}
    run.show_batch(strategies.view(kit.ordinary_batch(train)))
    run.finish(scores, baseline="the commonest class")


# Collates that were pickled with version 1 look for these here. A copy of this file needs none.
padded, resized, channels_first = strategies.padded, strategies.resized, strategies.channels_first

if __name__ == "__main__":
    kit.run_command(main)

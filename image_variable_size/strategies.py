"""The other ways to batch, and their flags. Each makes batches with the keys of collate.py's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision.transforms.v2.functional import resize

import examplekit as kit
from collatekit import BucketBatchSampler, Collate, Pad, Padded
from examplekit.loop import View

from .collate import collate
from .data import DataArgs, ImageDataset

Samples = list[dict[str, Any]]


def channels_first(images: list[Tensor]) -> list[Tensor]:
    return [image.permute(2, 1, 0) for image in images]  # [W, H, C] -> [C, H, W]


def padded(images: list[Tensor], shapes: Any = None) -> Padded:
    return Pad(dims=(-2, -1), shapes=shapes)(channels_first(images))


def resized(images: list[Tensor], size: int) -> Tensor:
    return torch.stack([resize(image, [size, size]) for image in channels_first(images)])


def pad_with_collatekit(samples: Samples, shapes: Any = None) -> dict[str, Any]:
    """The batch that collate.py makes. With `shapes`, it is padded to the smallest that fits."""
    batch = Collate({"x": partial(padded, shapes=shapes)})(samples)
    # As an array, the sizes stay on the CPU, where a stock net reads them without waiting.
    return {"x": batch["x"].data, "sizes": batch["x"].sizes.numpy(), "y": batch["y"]}


def resize_all(samples: Samples, size: int) -> dict[str, Any]:
    """--strategy resize: all images get one size, so nothing is padded."""
    batch = Collate({"x": partial(resized, size=size)})(samples)
    return batch | {"sizes": np.full((len(samples), 2), size)}


def one_at_a_time(samples: Samples) -> kit.Parts:
    """--strategy per-sample: batches of one. Their gradients add up to the padded batch's."""
    return kit.Parts(collate([sample]) for sample in samples)


@dataclass
class StrategyArgs(DataArgs):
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
        if self.model and self.strategy == "per-sample":
            kit.note("per-sample misleads a stock net's BatchNorm, which gets one image at a time")
        if self.compile and not self.model:
            raise kit.UserError("--compile is for a stock net. Add one, such as --model resnet18.")
        if self.compile and (self.no_bucket or self.strategy == "per-sample"):
            raise kit.UserError(
                "--compile needs batches in few shapes, which --no-bucket and "
                "--strategy per-sample rule out. Drop one."
            )


def is_asked_for(args: StrategyArgs) -> bool:
    """Whether the flags ask for other batches than those that fixed.py makes."""
    return args.strategy != "pad" or args.no_bucket or args.collatekit or args.model is not None


def make_loader(dataset: ImageDataset, args: StrategyArgs, training: bool) -> DataLoader[Any]:
    sizes = [(args.size, args.size)] * len(dataset) if args.strategy == "resize" else dataset.sizes
    shapes = args.shapes if args.compile and training else None
    sampler = kit.batch_sampler(args, sizes, training, shapes=shapes)
    if args.strategy == "per-sample" and not training:  # which may be all that the memory holds
        sampler = BucketBatchSampler(sizes, batch_size=1, shuffle=False, rank=0, world_size=1)

    collate_fn: Callable[[Samples], Any]
    if args.strategy == "resize":
        collate_fn = partial(resize_all, size=args.size)
    elif args.strategy == "per-sample" and training:
        collate_fn = one_at_a_time
    elif args.collatekit or args.model:
        collate_fn = partial(pad_with_collatekit, shapes=sampler.shapes)
    else:
        collate_fn = collate
    return DataLoader(
        dataset,
        batch_sampler=sampler,
        collate_fn=collate_fn,
        num_workers=args.num_workers,
        pin_memory=args.pin_memory,
    )


def view(batch: dict[str, Any]) -> View:
    """Any strategy's batch, for the share of padding and for batch.png."""
    return {"images": Padded(batch["x"], torch.as_tensor(batch["sizes"]), dims=(-2, -1))}

"""The other ways to batch, made with `collatekit`, and one form of them all for the model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from collatekit import Collate, Pad, Padded
from examplekit.loop import View


def channels_first(images: list[Tensor]) -> list[Tensor]:
    return [image.permute(2, 1, 0) for image in images]  # [W, H, C] -> [C, H, W]


def padded(images: list[Tensor], shapes: Any = None) -> Padded:
    return Pad(dims=(-2, -1), shapes=shapes)(channels_first(images))


def resized(images: list[Tensor], size: int) -> Tensor:
    return torch.stack([resize(image, [size, size]) for image in channels_first(images)])


def make_collate(strategy: str, size: int, shapes: Any = None) -> Collate:
    rules = {
        "pad": partial(padded, shapes=shapes),
        "resize": partial(resized, size=size),
        "per-sample": channels_first,
    }
    return Collate({"x": rules[strategy]})  # type: ignore[dict-item]


def to_inputs(batch: dict[str, Any]) -> list[tuple[Tensor, Tensor | None, Tensor]]:
    """Images [B, C, H, W], real sizes and labels, for each pass through the model."""
    images, labels = batch["x"], batch["y"]
    if isinstance(images, Padded):
        return [(images.data, images.sizes, labels)]
    if isinstance(images, list):  # per-sample: batches of one, whose gradients the loop adds up
        return [(x[None], None, y[None]) for x, y in zip(images, labels, strict=True)]
    return [(images, batch.get("sizes"), labels)]  # resized, or padded by collate.py


def view(batch: dict[str, Any]) -> View:
    """For the share of padding, and for batch.png."""
    images = batch["x"]
    if "sizes" in batch:  # from collate.py
        images = Padded(images, batch["sizes"], dims=(-2, -1))
    return {"images": images if isinstance(images, Padded) else list(images)}

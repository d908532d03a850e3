"""Segmentation: an image and its label map padded together, and a loss that ignores the padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from collatekit import Collate, Pad, Padded, masked

IGNORE, CLASSES = -100, 4  # not 0, which is a class


def make_samples() -> list[Any]:
    """Synthetic samples (image [3, H, W], labels [H, W])."""
    return [
        (torch.rand(3, *size), torch.randint(CLASSES, size)) for size in [(9, 14), (16, 7), (5, 5)]
    ]


def plain_collate(samples: list[Any]) -> tuple[Tensor, Tensor, Tensor]:
    sizes = torch.tensor([labels.shape for _, labels in samples])  # [B, 2]
    height, width = sizes.amax(0).tolist()

    def pad(x: Tensor, value: int) -> Tensor:
        return F.pad(x, (0, width - x.shape[-1], 0, height - x.shape[-2]), value=value)

    images = torch.stack([pad(image, 0) for image, _ in samples])  # [B, 3, H, W]
    return images, sizes, torch.stack([pad(labels, IGNORE) for _, labels in samples])


# Label files are often uint8, which can't hold -100.
COLLATE = Collate({0: Pad(dims=(-2, -1)), 1: Pad(IGNORE, dims=(-2, -1), dtype=torch.int64)})


def kit_collate(samples: list[Any]) -> tuple[Tensor, Tensor, Tensor]:
    images, labels = COLLATE(samples)
    return images.data, images.sizes, labels.data


class Segmenter(nn.Module):
    """Written for one image, with no thought of padding."""

    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8), nn.ReLU())
        self.classify = nn.Conv2d(8, CLASSES, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return F.interpolate(self.classify(self.down(x)), size=x.shape[-2:], mode="bilinear")


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        # The ignore index keeps the padding out of the loss; masked keeps it out of the logits.
        self.net = masked(Segmenter())

    def forward(self, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        """[B], each image's loss, summed over its pixels."""
        images, sizes, labels = batch
        logits = self.net(Padded(images, sizes, dims=(-2, -1))).data  # [B, classes, H, W]
        return F.cross_entropy(logits, labels, ignore_index=IGNORE, reduction="none").sum((1, 2))


def main() -> None:
    _, _, labels = batch = kit_collate(make_samples())
    real = (labels != IGNORE).sum()
    print(f"labels {list(labels.shape)}, of which {real} count")
    print(f"loss {Model()(batch).sum() / real:.3f}")


if __name__ == "__main__":
    main()

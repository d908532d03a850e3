"""Every way in which batching W×H×128 images of different sizes fails, run for real."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

from examplekit.cases import Cases, Mismatch, run_cases
from examplekit.errors import run_command

CASES = Cases()


def two_samples() -> Any:
    """A list of two samples, which serves as a dataset."""
    return [{"x": torch.rand(40, 32, 128), "y": 0}, {"x": torch.rand(18, 24, 128), "y": 1}]


def keep_as_list(samples: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [sample[key] for sample in samples] for key in ("x", "y")}


def alone_and_padded() -> tuple[Tensor, Tensor]:
    """A 6×6 image as a batch of one, and the same zero-padded to 16×16 for a larger batch mate."""
    image = torch.rand(1, 128, 6, 6)
    return image, F.pad(image, (0, 10, 0, 10))


@CASES.add(
    raises="stack expects each tensor to be equal size",
    cause="The default collate only stacks, and the images differ in width and height.",
    fix="Pad them and keep their sizes (collate.py), resize them, or run them one at a time.",
)
def default_collate() -> None:
    """A DataLoader with no collate_fn."""
    next(iter(DataLoader(two_samples(), batch_size=2)))


@CASES.add(
    raises="Trying to resize storage that is not resizable",
    cause="The same size mismatch. A worker sets aside shared memory for the images as they are, "
    "then shapes it as if each were as large as the first.",
    fix="The same as for default-collate. num_workers=0 shows the real message.",
)
def in_a_worker() -> None:
    """The same, with num_workers=1."""
    next(iter(DataLoader(two_samples(), batch_size=2, num_workers=1)))


@CASES.add(
    raises="conv2d() received an invalid combination of arguments",
    cause="A list gets past the DataLoader, but a convolution takes one tensor.",
    fix="Pad or resize into one tensor, or loop over the list as --strategy per-sample does.",
)
def list_of_images() -> None:
    """A collate_fn that returns a list."""
    batch = next(iter(DataLoader(two_samples(), batch_size=2, collate_fn=keep_as_list)))
    nn.Conv2d(128, 8, kernel_size=3)(batch["x"])


@CASES.add(
    raises="to have 128 channels, but got 40 channels instead",
    cause="Conv2d reads dim 1 as the channels, and here that is the width.",
    fix="permute(2, 1, 0) each image from [W, H, C] to [C, H, W]. A reshape would scramble it.",
)
def channels_last() -> None:
    """Batch size 1, with the channels still last."""
    batch = next(iter(DataLoader(two_samples(), batch_size=1)))
    nn.Conv2d(128, 8, kernel_size=3)(batch["x"])


@CASES.add(
    cause="The first convolution writes into the padding, through its bias and the pixels at the "
    "edge. The second reads that back into the image.",
    fix="Zero the padding again before every convolution, as MaskedBlock in model.py does.",
)
def padded_convolution() -> Mismatch:
    """Zero padding leaks through two convolutions."""
    alone, padded = alone_and_padded()
    net = nn.Sequential(nn.Conv2d(128, 8, 3, padding=1), nn.Conv2d(8, 3, 3, padding=1))
    return Mismatch(wrong=net(padded)[0, :, 5, 5], right=net(alone)[0, :, 5, 5])  # a real pixel


@CASES.add(
    cause="The average takes in the padding, so it shrinks as the batch mates grow.",
    fix="Divide the real pixels' sum by the real area. Before a max, fill the padding with -inf.",
)
def padded_pooling() -> Mismatch:
    """Zero padding changes the prediction through pooling."""
    alone, padded = alone_and_padded()
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 3))
    return Mismatch(wrong=net(padded)[0], right=net(alone)[0])  # the logits


@CASES.add(
    cause="BatchNorm takes its mean and variance from the padding too, and keeps them for testing.",
    fix="Take the statistics from real pixels only, as MaskedGroupNorm in model.py does.",
)
def padded_batchnorm() -> Mismatch:
    """Zero padding shifts BatchNorm's statistics."""
    alone, padded = alone_and_padded()
    norm = nn.BatchNorm2d(128).train()
    return Mismatch(wrong=norm(padded)[0, :3, 0, 0], right=norm(alone)[0, :3, 0, 0])


@CASES.add(
    cause="With one image at a time, BatchNorm removes each image's own mean in training, but a "
    "running mean in testing. Accumulating gradients doesn't make a batch of it.",
    fix="Use GroupNorm, which treats an image the same alone, in a batch, and in testing.",
)
def batchnorm_one_at_a_time() -> Mismatch:
    """BatchNorm on one image at a time trains on other features than it is tested on."""
    dark, bright = torch.rand(1, 1, 6, 6), torch.rand(1, 1, 6, 6) + 1
    norm = nn.BatchNorm2d(1, momentum=None)
    in_training = torch.cat([norm.train()(image) for image in (dark, bright)])
    in_testing = torch.cat([norm.eval()(image) for image in (dark, bright)])
    return Mismatch(wrong=in_training.mean((1, 2, 3)), right=in_testing.mean((1, 2, 3)))


if __name__ == "__main__":
    run_command(lambda: run_cases(CASES))

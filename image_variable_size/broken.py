"""Every way in which batching W×H×128 images of different sizes fails, each beside its fix.

python -m image_variable_size.broken                  runs them all
python -m image_variable_size.broken padded-pooling   runs one; --list names them

Each case is checked: it must fail as it says, and `fixed` must equal `right`.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from examplekit.cases import Cases, Values, fails, run_cases
from examplekit.errors import run_command
from image_variable_size.collate import collate
from image_variable_size.model import MaskedConvNet, MaskedGroupNorm, pixel_mask

CASES = Cases()


def two_samples() -> Any:
    """A list of a large and a small sample, which serves as a dataset."""
    seeded = torch.Generator().manual_seed(0)
    return [
        {"x": torch.rand(40, 32, 128, generator=seeded), "y": 0},
        {"x": torch.rand(18, 24, 128, generator=seeded), "y": 1},
    ]


def small_image() -> Tensor:
    """The small sample alone, with its channels first: [1, 128, 24, 18]."""
    return two_samples()[1]["x"].permute(2, 1, 0)[None]


def small_image_padded() -> tuple[Tensor, Tensor]:
    """The same as it lies in the batch, [1, 128, 32, 40], and its real size, [[24, 18]]."""
    batch = collate(two_samples())
    return batch["x"][1:], batch["sizes"][1:]


def keep_as_list(samples: list[dict[str, Any]]) -> dict[str, list[Any]]:
    return {key: [sample[key] for sample in samples] for key in ("x", "y")}


@CASES.add(raises="stack expects each tensor to be equal size")
def default_collate() -> Values:
    """A DataLoader with no collate_fn."""
    with fails():
        next(iter(DataLoader(two_samples(), batch_size=2)))

    # Cause: The default collate only stacks, and the images differ in width and height.
    # Fix: Pad them and keep their sizes, as collate.py does, for a model that uses the sizes.
    batch = next(iter(DataLoader(two_samples(), batch_size=2, collate_fn=collate)))
    model = MaskedConvNet(channels=128, classes=3)
    fixed = model(batch["x"], batch["sizes"])[1]  # the small image's logits
    right = model(small_image())[0]
    return Values(right, fixed)


@CASES.add(raises="Trying to resize storage that is not resizable")
def in_a_worker() -> Values:
    """The same, with num_workers=1."""
    with fails():
        next(iter(DataLoader(two_samples(), batch_size=2, num_workers=1)))

    # Cause: The same size mismatch, which num_workers=0 would show. A worker sets aside shared
    # memory for the images as they are, then shapes it as if each were as large as the first.
    # Fix: The same collate_fn, which runs in a worker too.
    batch = next(iter(DataLoader(two_samples(), batch_size=2, num_workers=1, collate_fn=collate)))
    fixed = batch["x"][1, :3, 23, 17]  # three channels of the small image's last pixel
    right = small_image()[0, :3, 23, 17]
    return Values(right, fixed)


@CASES.add(raises="conv2d() received an invalid combination of arguments")
def list_of_images() -> Values:
    """A collate_fn that returns a list."""
    conv = nn.Conv2d(128, 3, kernel_size=3)
    batch = next(iter(DataLoader(two_samples(), batch_size=2, collate_fn=keep_as_list)))
    with fails():
        conv(batch["x"])

    # Cause: A list gets past the DataLoader, but a convolution takes one tensor.
    # Fix: Pad the images into one tensor, as collate.py does, or run them one at a time.
    batch = next(iter(DataLoader(two_samples(), batch_size=2, collate_fn=collate)))
    fixed = conv(batch["x"])[1, :, 0, 0]  # the small image's first pixel
    right = conv(small_image())[0, :, 0, 0]
    return Values(right, fixed)


@CASES.add(raises="to have 128 channels, but got 40 channels instead")
def channels_last() -> Values:
    """Batch size 1, with the channels still last."""
    conv = nn.Conv2d(128, 3, kernel_size=1, bias=False)
    images = next(iter(DataLoader(two_samples(), batch_size=1)))["x"]  # [B, W, H, C]
    with fails():
        conv(images)

    # Cause: Conv2d reads dim 1 as the channels, and here that is the width.
    # Fix: Permute to [B, C, H, W], as collate.py does. A reshape would scramble the pixels.
    fixed = conv(images.permute(0, 3, 2, 1))[0, :, 2, 5]  # the pixel in row 2, column 5
    right = conv.weight.view(3, 128) @ images[0, 5, 2]  # the same, worked out
    return Values(right, fixed)


@CASES.add()
def padded_convolution() -> Values:
    """Zero padding leaks through two convolutions."""
    padded, sizes = small_image_padded()
    first, second = nn.Conv2d(128, 8, 3, padding=1), nn.Conv2d(8, 3, 3, padding=1)
    wrong = second(first(padded))[0, :, 23, 17]  # the last real pixel
    right = second(first(small_image()))[0, :, 23, 17]

    # Cause: The first convolution writes into the padding, through its bias and the pixels at the
    # edge. The second reads that back into the image.
    # Fix: Zero the padding again before every convolution, as MaskedBlock in model.py does.
    mask = pixel_mask(sizes, padded)  # [B, 1, H, W], True on real pixels
    fixed = second(first(padded) * mask)[0, :, 23, 17]
    return Values(right, fixed, wrong)


@CASES.add()
def padded_pooling() -> Values:
    """Zero padding changes the prediction through pooling."""
    padded, sizes = small_image_padded()
    head = nn.Linear(128, 3)
    wrong = head(padded.mean((2, 3)))[0]  # the logits
    right = head(small_image().mean((2, 3)))[0]

    # Cause: The mean takes in the padding, so it shrinks as the batch mates grow.
    # Fix: Divide the real pixels' sum by the real area. Before a max, fill the padding with -inf.
    mask = pixel_mask(sizes, padded)  # [B, 1, H, W], True on real pixels
    fixed = head((padded * mask).sum((2, 3)) / mask.sum((2, 3)))[0]
    return Values(right, fixed, wrong)


@CASES.add()
def padded_batchnorm() -> Values:
    """Zero padding shifts BatchNorm's statistics."""
    padded, sizes = small_image_padded()
    norm = nn.BatchNorm2d(128).train()
    wrong = norm(padded)[0, :3, 0, 0]  # three channels of the first pixel
    right = norm(small_image())[0, :3, 0, 0]

    # Cause: BatchNorm takes its mean and variance from the padding too, and keeps them for testing.
    # Fix: Take the statistics from real pixels only, as MaskedGroupNorm in model.py does.
    masked_norm = MaskedGroupNorm(num_groups=128, num_channels=128)  # per channel, as BatchNorm
    fixed = masked_norm(padded, pixel_mask(sizes, padded))[0, :3, 0, 0]
    return Values(right, fixed, wrong)


@CASES.add()
def batchnorm_one_at_a_time() -> Values:
    """BatchNorm on one image at a time trains on other features than it is tested on."""
    dark, bright = small_image(), small_image() + 1

    def largest_gap(norm: nn.Module) -> Tensor:
        in_training = torch.cat([norm.train()(dark), norm.train()(bright)])
        in_testing = norm.eval()(torch.cat([dark, bright]))
        return (in_training - in_testing).abs().max()

    wrong = largest_gap(nn.BatchNorm2d(128, momentum=None))
    right = torch.tensor(0.0)

    # Cause: With one image at a time, BatchNorm removes each image's own mean in training, but a
    # running mean in testing. Accumulating gradients doesn't make a batch of it.
    # Fix: Use GroupNorm, which treats an image the same alone, in a batch, and in testing.
    fixed = largest_gap(nn.GroupNorm(num_groups=8, num_channels=128))
    return Values(right, fixed, wrong)


if __name__ == "__main__":
    run_command(lambda: run_cases(CASES))

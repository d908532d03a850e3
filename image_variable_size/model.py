"""A conv net that gives an image the same output in a padded batch as alone.

B images, C channels, H × W padded pixels, G groups of channels. Each image lies at the top left.
"""

import torch
from torch import Tensor, nn

GRID = 12  # cells along each side, when every image is pooled to one size


def pixel_mask(sizes: Tensor, images: Tensor) -> Tensor:
    """[B, 1, H, W], True on real pixels. Without the 1, it would broadcast over the wrong dim."""
    rows = torch.arange(images.shape[2], device=images.device) < sizes[:, :1]  # [B, H]
    columns = torch.arange(images.shape[3], device=images.device) < sizes[:, 1:]  # [B, W]
    return rows[:, None, :, None] & columns[:, None, None, :]


class MaskedGroupNorm(nn.GroupNorm):
    """Normalises each image by its own real pixels, in training too, and zeroes its padding."""

    def forward(self, x: Tensor, mask: Tensor, relu: bool = False) -> Tensor:  # type: ignore[override]
        groups = x.unflatten(1, (self.num_groups, -1))  # [B, G, C / G, H, W]
        real, dims = mask[:, None].to(x.dtype), (2, 3, 4)  # [B, 1, 1, H, W]
        count = real.sum(dims, keepdim=True) * groups.shape[2]
        mean = (groups * real).sum(dims, keepdim=True) / count
        centred = (groups - mean) * real
        variance = centred.square().sum(dims, keepdim=True) / count
        scale = self.weight.view(self.num_groups, -1, 1, 1) / (variance + self.eps).sqrt()
        shift = self.bias.view(self.num_groups, -1, 1, 1)
        x = ((centred * scale + shift) * real).flatten(1, 2)  # [B, C, H, W]
        return x.relu() if relu else x


class MaskedBlock(nn.Module):
    """Convolution, norm and ReLU. The padding is zero on the way in, and zero on the way out.

    So at an image's edge the kernel sees zeros, just as it does when the image is alone.
    """

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride
        self.conv = nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1, bias=False)
        self.norm = MaskedGroupNorm(8, outputs)

    def forward(self, x: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
        x = self.conv(x)
        sizes = (sizes - 1) // self.stride + 1  # what the convolution makes of each size alone
        return self.norm(x, pixel_mask(sizes, x), relu=True), sizes


def average_to_grid(x: Tensor, sizes: Tensor, cells: int) -> Tensor:
    """[B, C, cells, cells]: averages over a grid that spans each image, and none of its padding."""

    def shares(lengths: Tensor, padded: int) -> Tensor:
        """[B, cells, padded]: the share of each cell that each pixel covers, along one dim."""
        step = lengths.view(-1, 1, 1).to(x.dtype) / cells
        start = step * torch.arange(cells, device=x.device)[:, None]
        pixel = torch.arange(padded, device=x.device)
        overlap = torch.minimum(start + step, pixel + 1) - torch.maximum(start, pixel)
        return overlap.clamp(min=0) / step

    rows, columns = shares(sizes[:, 0], x.shape[2]), shares(sizes[:, 1], x.shape[3])
    x = torch.einsum("bchw,bjw->bchj", x, columns)  # [B, C, H, cells]
    return torch.einsum("bchj,bih->bcij", x, rows)


def plain_block(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, kernel_size=3, stride=stride, padding=1, bias=False)
    return nn.Sequential(conv, nn.GroupNorm(8, outputs), nn.ReLU())


class MaskedConvNet(nn.Module):
    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.standardise = MaskedGroupNorm(1, channels, eps=1e-10)
        self.blocks = nn.ModuleList(
            [MaskedBlock(channels, 32, stride=2), MaskedBlock(32, 32), MaskedBlock(32, 48)]
        )
        # From the grid on, all images have one size, so these layers need no mask.
        self.layout = nn.Sequential(
            plain_block(48, 64, stride=2), plain_block(64, 128), plain_block(128, 128)
        )
        self.head = nn.Linear(channels + 48 + 128, classes)

    def forward(self, images: Tensor, sizes: Tensor | None = None) -> Tensor:
        """Logits [B, classes], for `images` [B, C, H, W] and their real `sizes` [B, 2]."""
        if sizes is None:  # nothing is padded
            sizes = torch.tensor(images.shape[2:]).expand(len(images), 2)
        sizes = torch.as_tensor(sizes, device=images.device)
        mask = pixel_mask(sizes, images)
        x = images.masked_fill(~mask, 0)  # whatever the padding held
        means = x.sum((2, 3)) / sizes.prod(1, keepdim=True)  # [B, C], over the real area
        brightness = means.asinh()  # which standardising removes, and which may matter

        x = self.standardise(x, mask)
        for block in self.blocks:
            x, sizes = block(x, sizes)

        # What is there, at its true size in pixels. Padding must never be the maximum.
        peaks = x.masked_fill(~pixel_mask(sizes, x), -torch.inf).flatten(2).max(2).values  # [B, 48]
        # The shapes that it forms, whatever the image's size.
        grid = average_to_grid(x, sizes, GRID)
        layout = self.layout(grid).flatten(2).max(2).values  # [B, 128]
        return self.head(torch.cat([brightness, peaks, layout], dim=1))

"""`Resize`: images brought to one size."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core import assemble
from .._core.convert import find
from .._core.dtypes import is_whole
from .._core.errors import Place
from .._core.label_maps import first_label_map, has_mask_type
from .._core.palettes import has_palette
from .._core.shapes import align
from .base import Rule, dense_tensors, integers, permuted, require, require_permutation, spread

CHANNEL_COUNTS = (1, 3, 4)
SHORTEST_SIDE = 8


@dataclass(frozen=True, repr=False)
class Resize(Rule[Tensor]):
    """A rule that resizes images to one size, and stacks them into a tensor of the same dtype.

    Args:
        size: The new size of the last two dims, as (height, width) or one number for both.
        mode: "bilinear" or "bicubic", which are antialiased, or for label maps "nearest" or
            "nearest-exact". As in torch, only the last lines up with a bilinear image to the half
            pixel. Without a mode it is bilinear, but refuses what may be a label map, since
            blending would make new classes. int64 and bool are never blended.
        permute: A new order for each sample's dims, which is applied first. Pass (2, 0, 1) for
            images with their channels last, which are refused without it.

    >>> Resize(4)([torch.rand(3, 5, 9), torch.rand(3, 8, 6)]).shape
    torch.Size([2, 3, 4, 4])
    """

    size: int | Sequence[int]
    _: KW_ONLY
    mode: str | None = None
    permute: Sequence[int] | None = None

    def __post_init__(self) -> None:
        integers(self, "size", 2, minimum=1)
        modes = ("bilinear", "bicubic", "nearest", "nearest-exact")
        require(self.mode in (None, *modes), self, "mode", f"one of {modes}")
        require_permutation(self)

    def collate(self, values: list[Any], place: Place) -> Tensor:
        size = spread(self.size, 2)
        if not values:
            return torch.empty(0, *size)
        picks = self.mode in ("nearest", "nearest-exact")
        if not picks and (palettes := find(values, has_palette)):
            raise place.error(
                f"{place.name(palettes[0][0])} is a palette image, and {self!r} would blend its "
                "indices into others.",
                f'for a label map, use Resize({self.size}, mode="nearest"). For a picture, return '
                "image.convert('RGB') from __getitem__.",
            )
        images = dense_tensors(values, None, self, place, for_classes=picks, dims=(-2, -1))
        if self.permute is None:
            self._check_channels_are_first(images, place)
        else:
            images = permuted(images, self.permute, self, place)
        images = align(images, (-2, -1), self, place)
        for position, image in enumerate(images):
            if image.numel() == 0:
                raise place.error(
                    f"{place.name(position)} is empty, so there is nothing to resize.",
                    "return None for it from __getitem__, and use Collate(skip_none=True).",
                )
        if picks:
            return assemble.stack([self._pick(image, size) for image in images])
        self._check_is_no_label_map(values, images, place)
        return assemble.stack([self._blend(image, size) for image in images])

    def _check_channels_are_first(self, images: list[Tensor], place: Place) -> None:
        shapes = [image.shape for image in images]
        has_channels_last = {shape[-1] for shape in shapes} in [{n} for n in CHANNEL_COUNTS]
        if has_channels_last and all(len(s) > 2 and min(s[-3:-1]) >= SHORTEST_SIDE for s in shapes):
            *outer, height, width, channels = order = tuple(range(len(shapes[0])))
            raise place.error(
                f"{place.name(0)} is {list(shapes[0])}, which looks like channels last, and "
                f"{self!r} resizes the last two dims.",
                f"pass permute={(*outer, channels, height, width)}, which brings the channels to "
                f"the front. If the last dim is the width, pass permute={order}.",
            )

    def _check_is_no_label_map(self, values: list[Any], images: list[Tensor], place: Place) -> None:
        dtype, position, for_images = images[0].dtype, 0, 'pass mode="bilinear"'
        evidence = f"is {dtype}, as label maps are"
        if dtype in (torch.bool, torch.int64):
            for_images = "convert it to float"
        elif self.mode is not None:
            return
        elif masks := find(values, has_mask_type):
            position, evidence = masks[0][0], "is a Mask"
        elif dtype == torch.uint8 or not is_whole(dtype):  # as pictures are, so the values tell
            first = first_label_map(images)
            if first is None:
                return
            position, evidence = first, "has the few values or the flat regions of a label map"
        raise place.error(
            f"{place.name(position)} {evidence}, and {self!r} would blend its values into others.",
            f'use Resize({self.size}, mode="nearest"). For an image, {for_images}.',
        )

    def _pick(self, image: Tensor, size: tuple[int, ...]) -> Tensor:
        # Resize the indices, not the values: large labels would not survive a float.
        for dim, new in zip((-2, -1), size, strict=True):
            indices = torch.arange(image.shape[dim], dtype=torch.float32, device=image.device)
            picked = F.interpolate(indices[None, None], new, mode=str(self.mode))[0, 0]
            image = image.movedim(dim, 0)[picked.long()].movedim(0, dim)
        return image

    def _blend(self, image: Tensor, size: tuple[int, ...]) -> Tensor:
        wide = image.dtype in (torch.float64, torch.int32, torch.uint32, torch.uint64)
        planes = image.reshape(1, -1, *image.shape[-2:]).to(
            torch.float64 if wide else torch.float32
        )
        planes = F.interpolate(planes, size, mode=self.mode or "bilinear", antialias=True)
        if is_whole(image.dtype):
            planes = planes.round().clamp(
                torch.iinfo(image.dtype).min, torch.iinfo(image.dtype).max
            )
        return planes.to(image.dtype).reshape(*image.shape[:-2], *size)

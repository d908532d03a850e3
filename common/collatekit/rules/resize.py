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
from .._core.ignoring import names_a_target, words_of
from .._core.palettes import has_palette
from .._core.shapes import align
from .base import Rule, dense_tensors, integers, require, spread


@dataclass(frozen=True, repr=False)
class Resize(Rule[Tensor]):
    """Resize the last two dims to `size`, (height, width) or one side for both. Keeps the dtype.

    Without a `mode` it is bilinear, but refuses what may be a label map.
    """

    size: int | Sequence[int]
    _: KW_ONLY
    mode: str | None = None

    def __post_init__(self) -> None:
        integers(self, "size", 2, minimum=1)
        modes = ("bilinear", "bicubic", "nearest", "nearest-exact")
        require(self.mode in (None, *modes), self, "mode", f"one of {modes}")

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
        images = align(images, (-2, -1), self, place)
        for position, image in enumerate(images):
            if image.numel() == 0:
                raise place.error(
                    f"{place.name(position)} is empty, so there is nothing to resize.",
                    "return None for it from __getitem__, and use Collate(skip_none=True).",
                )
        if picks:
            return assemble.stack([self._pick(image, size) for image in images])
        self._check_is_no_label_map(images[0], place)
        return assemble.stack([self._blend(image, size) for image in images])

    def _check_is_no_label_map(self, image: Tensor, place: Place) -> None:
        evidence, for_images = f"is {image.dtype}, as label maps are", 'pass mode="bilinear"'
        if image.dtype in (torch.bool, torch.int64):
            for_images = "convert it to float"
        elif self.mode is not None or not is_whole(image.dtype):
            return
        elif image.dtype == torch.uint8:  # as ordinary images are, so only the name can tell
            is_named = names_a_target(place.path, 2) or "mask" in words_of(place.path)
            if not is_named or image.shape[:-2].numel() > 1:
                return
            evidence = "has the name and the single channel of a label map"
        raise place.error(
            f"{place.name(0)} {evidence}, and {self!r} would blend its values into others.",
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

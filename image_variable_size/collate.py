"""The fix in plain PyTorch: channels first, padded to the largest image, with the real sizes."""

from typing import Any

import torch
from torch import Tensor


def collate(samples: list[dict[str, Any]]) -> dict[str, Tensor]:
    """Batch samples {"x": [W, H, C], "y": class}. The batch stays on the CPU."""
    images = [torch.as_tensor(sample["x"]) for sample in samples]
    # YOUR LAYOUT: this line is for [W, H, C]. For [H, W, C] use (2, 0, 1); for [C, H, W], drop it.
    images = [image.permute(2, 1, 0) for image in images]  # [C, H, W]
    # The copy below would silently broadcast a grey image, and truncate floats among integers.
    if len({(len(image), image.dtype) for image in images}) > 1:
        raise ValueError("Every image needs the same number of channels and the same dtype.")

    sizes = torch.tensor([image.shape[1:] for image in images])  # [B, 2]
    height, width = sizes.amax(0).tolist()
    padded = images[0].new_zeros(len(images), len(images[0]), height, width)  # [B, C, H, W]
    for slot, image in zip(padded, images, strict=True):
        slot[:, : image.shape[1], : image.shape[2]] = image
    # The padding alone would change the prediction. The model needs the sizes to ignore it.
    return {"x": padded, "sizes": sizes, "y": torch.tensor([sample["y"] for sample in samples])}

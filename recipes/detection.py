"""Object detection: any number of boxes per image, none included, into a torchvision detector.

Those detectors take lists, and pad the images themselves, with no mask. So `fixed_size` is what
makes an image's result independent of its batch mates.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator

from collatekit import Collate, Keep, Pack

Batch = tuple[list[Tensor], list[dict[str, Tensor]]]


def make_samples() -> list[Any]:
    """Synthetic samples (image, {"boxes": [[x1, y1, x2, y2], ...], "labels": [...]})."""
    return [
        (torch.rand(3, 40, 64), {"boxes": [[2, 4, 30, 36], [20, 8, 60, 30]], "labels": [1, 2]}),
        (torch.rand(3, 56, 32), {"boxes": [], "labels": []}),
        (torch.rand(3, 48, 48), {"boxes": [[8, 8, 40, 44]], "labels": [2]}),
    ]


def plain_collate(samples: list[Any]) -> Batch:
    # An empty list knows neither its dtype nor that a box has 4 numbers, so both are spelled out.
    return [image for image, _ in samples], [
        {
            "boxes": torch.tensor(target["boxes"], dtype=torch.float32).reshape(-1, 4),
            "labels": torch.tensor(target["labels"], dtype=torch.int64),
        }
        for _, target in samples
    ]


# Packed, the boxes leave a worker as one tensor, however many images there are.
COLLATE = Collate(
    {0: Keep(), "1.boxes": Pack(dtype=torch.float32), "1.labels": Pack(dtype=torch.int64)}
)


def kit_collate(samples: list[Any]) -> Batch:
    images, targets = COLLATE(samples)
    pairs = zip(targets["boxes"].unbind(), targets["labels"].unbind(), strict=True)
    # The reshape is for a batch in which no image has a box.
    return images, [{"boxes": boxes.reshape(-1, 4), "labels": labels} for boxes, labels in pairs]


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        backbone: Any = nn.Sequential(nn.Conv2d(3, 32, kernel_size=8, stride=8), nn.ReLU())
        backbone.out_channels = 32
        anchors = AnchorGenerator(sizes=((8,),), aspect_ratios=((1.0,),))
        self.detector = FCOS(
            backbone,
            3,
            anchor_generator=anchors,
            fixed_size=(64, 64),
            score_thresh=0.01,
            detections_per_img=5,
        )

    def forward(self, batch: Batch) -> Any:
        """The losses in training, and each image's detections in evaluation."""
        return self.detector(*batch)


def main() -> None:
    model, batch = Model(), kit_collate(make_samples())
    print("boxes:", [list(target["boxes"].shape) for target in batch[1]])
    print(f"loss {sum(model(batch).values()):.3f}")
    print("detections per image:", [len(found["boxes"]) for found in model.eval()(batch)])


if __name__ == "__main__":
    main()

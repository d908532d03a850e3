"""Images of different sizes, from the samples to the proof. It needs only torch.

B images, C channels, H × W pixels.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader


def make_samples(count: int) -> Any:
    """Synthetic W×H×128 images, each of its own size, with a bar that stands (0) or lies (1)."""
    samples = []
    for index in range(count):
        width, height = torch.randint(8, 21, (2,)).tolist()
        image, label = torch.randn(width, height, 128) / 2, index % 2
        x, y = (int(torch.randint(side - 5, ())) for side in (width, height))
        bar_width, bar_height = (6, 2) if label else (2, 6)
        image[x : x + bar_width, y : y + bar_height] += 1
        samples.append({"x": image, "y": label})
    return samples  # a list serves as a dataset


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


def pixel_mask(sizes: Tensor, images: Tensor) -> Tensor:
    """[B, 1, H, W], True on real pixels. Without the 1, it would broadcast over the wrong dim."""
    rows = torch.arange(images.shape[2], device=images.device) < sizes[:, :1]  # [B, H]
    columns = torch.arange(images.shape[3], device=images.device) < sizes[:, 1:]  # [B, W]
    return rows[:, None, :, None] & columns[:, None, None, :]


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Conv2d(128, 16, kernel_size=3, padding=1)
        self.second = nn.Conv2d(16, 32, kernel_size=3, padding=1)
        self.head = nn.Linear(32, 2)

    def forward(self, images: Tensor, sizes: Tensor) -> Tensor:
        mask = pixel_mask(sizes, images)
        # A convolution writes into the padding, and the next would read that. So zero it again.
        x = self.first(images).relu() * mask
        x = self.second(x).relu() * mask
        mean = x.sum((2, 3)) / mask.sum((2, 3))  # [B, 32], over the real area and not the padded
        return self.head(mean)


def main() -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    train, test = make_samples(400), make_samples(100)
    model = Net().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

    for epoch in range(1, 6):
        for batch in DataLoader(train, batch_size=16, shuffle=True, collate_fn=collate):
            batch = {key: value.to(device) for key, value in batch.items()}  # here, not in collate
            loss = F.cross_entropy(model(batch["x"], batch["sizes"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    model.cpu().eval().requires_grad_(False)
    batch = collate(test)
    logits = model(batch["x"], batch["sizes"])
    accuracy = (logits.argmax(1) == batch["y"]).float().mean()
    commonest = batch["y"].bincount().max() / len(test)
    print(f"held-out accuracy: {accuracy:.2f}, baseline (the commonest class): {commonest:.2f}")

    # The proof. Take out one `* mask` above, and it fails.
    for sample, in_batch in zip(test, logits, strict=True):
        one = collate([sample])
        torch.testing.assert_close(model(one["x"], one["sizes"])[0], in_batch, atol=1e-4, rtol=0)
    print("Each image gives the same result alone and in a batch.")


if __name__ == "__main__":
    main()

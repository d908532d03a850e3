"""Classify synthetic images of many sizes with Lightning, which validates before it trains."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


def images(count):
    sizes = torch.randint(6, 20, (count, 2)).tolist()
    return [(torch.rand(3, *size), index % 4) for index, size in enumerate(sizes)]


def collate(samples):
    height, width = (max(image.size(dim) for image, _ in samples) for dim in (1, 2))
    pixels = torch.zeros(len(samples), 3, height, width)
    mask = torch.zeros(len(samples), 1, height, width)
    for row, (image, _) in enumerate(samples):
        pixels[row, :, : image.size(1), : image.size(2)] = image
        mask[row, :, : image.size(1), : image.size(2)] = 1
    return pixels, mask, torch.tensor([label for _, label in samples])


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3, padding=1)
        self.second = nn.Conv2d(8, 8, 3, padding=1)
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4))

    def forward(self, pixels, mask):
        x = self.first(pixels).relu()
        x = self.second(x * mask).relu()
        pooled = (x * mask).sum((2, 3)) / mask.sum((2, 3))
        return self.head(pooled)

    def training_step(self, batch):
        pixels, mask, labels = batch
        loss = F.cross_entropy(self(pixels, mask), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        pixels, mask, labels = batch
        self.log("accuracy", (self(pixels, mask).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


training = DataLoader(images(40), 4, shuffle=True, collate_fn=collate)
validation = DataLoader(images(12), 4, collate_fn=collate)
lightning.Trainer(accelerator="cpu", max_epochs=2).fit(Classifier(), training, validation)

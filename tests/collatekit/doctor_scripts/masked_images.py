"""Classify synthetic images with a plain conv net, which `masked` makes exact."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from collatekit import Collate, Pad, masked

sizes = torch.randint(6, 20, (24, 2)).tolist()
dataset = [{"image": torch.rand(3, *size), "label": size[0] % 4} for size in sizes]
net = nn.Sequential(
    nn.Conv2d(3, 8, 3, padding=1),
    nn.BatchNorm2d(8),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(8, 4, 3, padding=1),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
)
model = masked(net)
optimizer = torch.optim.Adam(model.parameters())
for batch in DataLoader(dataset, 4, collate_fn=Collate({"image": Pad(dims=(1, 2))})):
    F.cross_entropy(model(batch["image"]), batch["label"]).backward()
    optimizer.step()
    optimizer.zero_grad()

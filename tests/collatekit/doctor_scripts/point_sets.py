"""Distil a frozen teacher on synthetic sets of points, with Accelerate and accumulation."""

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader


def collate(clouds):
    mask = pad_sequence([torch.ones(len(cloud), 1, dtype=torch.bool) for cloud in clouds], True)
    return pad_sequence(clouds, True), mask  # [B, N, 3] and [B, N, 1]


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        self.point = nn.Sequential(nn.Linear(3, 16), nn.Tanh())
        self.head = nn.Linear(16, 5)

    def forward(self, points, mask):
        total = (self.point(points) * mask).sum(1)
        return self.head(total)


class Student(nn.Module):
    def __init__(self):
        super().__init__()
        self.point = nn.Sequential(nn.Linear(3, 8), nn.ReLU())
        self.head = nn.Linear(8, 5)

    def forward(self, points, mask):
        centre = points.sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        features = self.point(points - centre)
        return self.head(features.masked_fill(~mask, -1e9).max(1).values)


accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
clouds = [torch.randn(size, 3) + 2 for size in range(5, 45)]
loader = DataLoader(clouds, 4, shuffle=True, collate_fn=collate)
teacher, student = Teacher().eval(), Student()
optimizer = torch.optim.Adam(student.parameters())
student, optimizer, loader = accelerator.prepare(student, optimizer, loader)
for points, mask in loader:
    with accelerator.accumulate(student):
        with torch.no_grad():
            wanted = teacher(points, mask).softmax(1)
        loss = F.kl_div(student(points, mask).log_softmax(1), wanted, reduction="batchmean")
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
accelerator.save_state("state")

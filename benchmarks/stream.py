"""Train a ResNet on synthetic images that each have their own size, in five ways."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torchvision import models

from collatekit import BucketBatchSampler, Pad, masked

from .race import Row

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
ON_CPU = DEVICE.type == "cpu"
IMAGES, SIDE, BATCH_SIZE = (640, 72, 32) if ON_CPU else (2560, 224, 64)
SHAPES, EPOCHS = 8, 5

Steps = list[list[Any]]  # for each update, the inputs whose gradients add up to it


@dataclass
class Way:
    model: Any
    sampler: BucketBatchSampler
    collate: Callable[[list[Tensor]], list[Any]]
    has_few_shapes: bool = False

    def epoch(self, images: list[Tensor]) -> Steps:
        steps = [self.collate([images[index] for index in batch]) for batch in self.sampler]
        return steps if ON_CPU else [[x.pin_memory() for x in inputs] for inputs in steps]

    def train(self, steps: Steps) -> float:
        """The seconds that it takes."""
        torch.backends.cudnn.benchmark = self.has_few_shapes  # it tunes anew for each new shape
        optimizer, started = torch.optim.SGD(self.model.parameters(), lr=1e-6), time.perf_counter()
        for inputs in steps:
            for x in inputs:
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=not ON_CPU):
                    loss = self.model(x.to(DEVICE, non_blocking=True)).square().sum()
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.get_device_module(DEVICE).synchronize()
        return time.perf_counter() - started

    def peak_bytes(self, steps: Steps) -> int:
        """The most that tensors take in these steps, beyond what was there before."""
        if not ON_CPU:
            torch.accelerator.reset_peak_memory_stats()
            before = torch.accelerator.memory_allocated()
            self.train(steps)
            return torch.accelerator.max_memory_allocated() - before
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            self.train(steps)
        events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        return int(np.cumsum([e.nbytes() for e in events if e.name() == "[memory]"]).max())


def make_ways(net: nn.Module, sizes: np.ndarray, shapes: Any) -> dict[str, Way]:
    pad, pad_to_shape = Pad(dims=(-2, -1)), Pad(dims=(-2, -1), shapes=shapes)
    bucketed = BucketBatchSampler(sizes, batch_size=BATCH_SIZE)
    few = BucketBatchSampler(sizes, batch_size=BATCH_SIZE, shapes=shapes)
    side = round(math.sqrt(sizes.prod(1).mean()))
    return {
        "one at a time": Way(net, bucketed, lambda images: [x[None] for x in images]),
        "naive padding": Way(net, bucketed, lambda images: [pad(images).data]),
        "`masked`": Way(masked(net), bucketed, lambda images: [pad(images)]),
        f"`masked`, compiled for {SHAPES} shapes": Way(
            masked(net, compile=True), few, lambda images: [pad_to_shape(images)], True
        ),
        "one size with as many pixels, compiled": Way(
            torch.compile(net, dynamic=False),
            bucketed,
            lambda images: [torch.randn(len(images), 3, side, side)],
            True,
        ),
    }


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    drawn = np.random.default_rng(0).lognormal(math.log(SIDE), 0.3, (IMAGES, 2))
    sizes = drawn.clip(SIDE / 2, SIDE * 2).astype(int)
    # Every way gets the same images: those that fill whole batches, so each shape compiles once.
    whole = BucketBatchSampler(sizes, batch_size=BATCH_SIZE, shapes=SHAPES, drop_last=True)
    sizes = sizes[np.concatenate(list(whole))]
    images = [torch.randn(3, *size) for size in sizes]
    small = models.ResNet(models.resnet.BasicBlock, [1] * 4)
    name, net = ("ResNet-10", small) if ON_CPU else ("ResNet-50", models.resnet50())
    ways = make_ways(net.to(DEVICE), sizes, whole.shapes)

    seconds: dict[str, list[float]] = {label: [] for label in ways}
    for _ in range(1 + EPOCHS):  # in turns; the first compiles and warms up
        for label, way in ways.items():
            seconds[label].append(way.train(way.epoch(images)))
    speeds = {label: len(images) / statistics.median(own[1:]) for label, own in seconds.items()}
    for label, way in ways.items():
        value = (
            f"**{speeds[label] / speeds['one at a time']:.1f}×**: {speeds[label]:,.0f} images/s, "
            f"peak {way.peak_bytes(way.epoch(images)) / 2**20:,.0f} MiB, "
            f"first epoch {seconds[label][0]:,.0f} s"
        )
        yield Row(f"training {name}: {label}", "one at a time", value)

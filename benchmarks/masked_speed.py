"""The time of `masked` beside naive zero padding and one image at a time, as ratios of medians."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import nn

from collatekit import Pad, masked

IMAGES, SIDES = 32, (56, 72)


def step(model: nn.Module, batches: list[Any], optimizer: torch.optim.Optimizer | None) -> None:
    if optimizer is None:
        with torch.no_grad():
            for batch in batches:
                model(batch)
        return
    optimizer.zero_grad()
    for batch in batches:
        model(batch).square().sum().backward()
    optimizer.step()


def medians(runs: dict[str, Callable[[], None]], rounds: int) -> dict[str, float]:
    """Interleaved in one process: processes differ among themselves by as much as these do."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds + 1):  # the first only warms up
        for name, run in runs.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def row(name: str, training: bool) -> str:
    torch.manual_seed(0)
    model = torchvision.models.get_model(name, num_classes=10).eval()
    sides = torch.randint(SIDES[0], SIDES[1] + 1, (IMAGES, 2)).tolist()
    images = [torch.randn(3, *size) for size in sides]
    batch, alone, wrapped = Pad(dims=(-2, -1))(images), [x[None] for x in images], masked(model)
    with torch.no_grad():
        torch.testing.assert_close(wrapped(batch), torch.cat([model(x) for x in alone]))

    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-6) if training else None
    seconds = medians(
        {
            "masked": lambda: step(wrapped, [batch], optimizer),
            "naive": lambda: step(model, [batch.data], optimizer),
            "alone": lambda: step(model, alone, optimizer),
        },
        rounds=11 if training else 41,
    )
    return (
        f"| {name}, {'training step' if training else 'inference'} "
        f"| {seconds['masked'] / seconds['naive']:.2f}× "
        f"| {seconds['alone'] / seconds['masked']:.2f}× |"
    )


def main() -> None:
    print("| work | time, over naive padding's | speed, over one image at a time |")
    print("| --- | --- | --- |")
    for name in ("resnet18", "mobilenet_v3_small"):
        for training in (True, False):
            print(row(name, training), flush=True)


if __name__ == "__main__":
    main()

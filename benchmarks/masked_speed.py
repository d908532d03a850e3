"""The time of `masked` beside naive padding, masks by hand, and one sample at a time."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torchvision

from collatekit import Pad, masked

from .sequence_models import WORDS, Encoder, Tagger

IMAGES, SIDES, LENGTHS = 32, (56, 72), (20, 60)


def step(model: Any, batches: list[Any], optimizer: torch.optim.Optimizer | None) -> None:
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
        for name in random.sample(list(runs), len(runs)):  # each inherits the last one's memory
            started = time.perf_counter()
            runs[name]()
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


def sequence_row(name: str, model: Tagger | Encoder) -> str:
    lengths = torch.randint(LENGTHS[0], LENGTHS[1] + 1, (IMAGES,)).tolist()
    samples = [torch.randint(WORDS, (length,)) for length in lengths]
    batch, wrapped = Pad()(samples), masked(model.eval())
    torch.testing.assert_close(wrapped(batch).data, model.by_hand(batch), atol=1e-4, rtol=1e-4)
    optimizer = torch.optim.SGD(model.train().parameters(), lr=1e-6)
    seconds = medians(
        {
            "masked": lambda: step(lambda x: wrapped(x).data, [batch], optimizer),
            "by hand": lambda: step(model.by_hand, [batch], optimizer),
            "alone": lambda: step(model, [x[None] for x in samples], optimizer),
        },
        rounds=21,
    )
    return (
        f"| {name}, training step | {seconds['masked'] / seconds['by hand']:.2f}× "
        f"| {seconds['alone'] / seconds['masked']:.2f}× |"
    )


def main() -> None:
    torch.manual_seed(0)
    print("| work | time, over that with masks by hand | speed, over one sequence at a time |")
    print("| --- | --- | --- |")
    print(sequence_row("BiLSTM tagger", Tagger()), flush=True)
    print(sequence_row("4-layer Transformer", Encoder()), end="\n\n", flush=True)
    print("| work | time, over naive padding's | speed, over one image at a time |")
    print("| --- | --- | --- |")
    for name in ("resnet18", "mobilenet_v3_small"):
        for training in (True, False):
            print(row(name, training), flush=True)


if __name__ == "__main__":
    main()

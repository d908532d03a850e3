"""A ResNet-18 training step with `masked(compile=True)`, beside the compiled naive net's."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

import torch
import torchvision

from collatekit import Pad, masked

from .masked_speed import IMAGES, SIDES, medians, step
from .race import Row
from .stream import DEVICE


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    net = torchvision.models.resnet18(num_classes=10).to(DEVICE)
    pad = Pad(dims=(-2, -1), size=SIDES[1])
    sides = torch.randint(SIDES[0], SIDES[1] + 1, (8, IMAGES, 2)).tolist()
    batches = [pad([torch.randn(3, *size) for size in own]).to(DEVICE) for own in sides]

    def stepper(model: Any, inputs: list[Any]) -> Any:
        optimizer, stream = torch.optim.SGD(net.parameters(), lr=1e-6), itertools.cycle(inputs)

        def run() -> None:
            step(model, [next(stream)], optimizer)  # each time with other real sizes
            torch.get_device_module(DEVICE).synchronize()

        return run

    fused = masked(net, compile=True)
    runs = {
        "naive": stepper(torch.compile(net), [batch.data for batch in batches]),
        "masked": stepper(fused, batches),
    }
    torch.compile(torch.sin)(torch.ones(1))  # the compiler's own start-up belongs to neither
    first = {}
    for name, run in runs.items():
        started = time.perf_counter()
        run()
        first[name] = time.perf_counter() - started
    torch.testing.assert_close(fused(batches[1]), masked(net)(batches[1]), rtol=1e-2, atol=1e-2)
    runs["uncompiled"] = stepper(masked(net), batches)
    seconds = medians(runs, rounds=31)

    work, beside = "a ResNet-18 step with `masked(compile=True)`", "the compiled naive net"
    for name, other in [("naive", beside), ("uncompiled", "uncompiled `masked`")]:
        ours, theirs = seconds["masked"] * 1e3, seconds[name] * 1e3
        value = f"**{ours / theirs:.2f}× its time** ({ours:,.0f} ms against {theirs:,.0f})"
        yield Row(work, other, value)
    value = f"**{first['masked']:.0f} s** against {first['naive']:.0f}"
    yield Row("its first step, which compiles", beside, value)

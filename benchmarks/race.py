"""Time contenders against each other: each in its own process, in turns, on equal outputs."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch


@dataclass
class Work:
    run: Callable[[Any], Any]
    prepare: Callable[[], Any] = lambda: None  # makes the input of one call, and isn't timed
    repeats: int = 1  # calls per turn
    share: float = 1.0  # of the whole work that one call does
    # What all contenders must agree on, from the result of a call. None if there is nothing.
    outputs: Callable[[Any], list[Any]] | None = None


@dataclass
class Row:
    work: str
    beside: str
    value: str
    ratio: float | None = None  # the peer's time over ours, for the plot


def speedup(work: str, beside: str, ours: float, theirs: float) -> Row:
    unit, scale = ("s", 1) if ours > 0.5 else ("ms", 1e3) if ours > 1e-3 else ("µs", 1e6)
    value = f"**{theirs / ours:.1f}×** ({ours * scale:,.1f} {unit} against {theirs * scale:,.1f})"
    return Row(work, beside, value, theirs / ours)


def race(contenders: list[Callable[[], Work]], turns: int, threads: int = 1) -> list[float]:
    """The median seconds of each. One thread is what a DataLoader worker has."""
    context = multiprocessing.get_context("spawn")
    ends = [context.Pipe() for _ in contenders]
    processes = [
        context.Process(target=_serve, args=(make, theirs, threads), daemon=True)
        for make, (_, theirs) in zip(contenders, ends, strict=True)
    ]
    for process, (_, theirs) in zip(processes, ends, strict=True):
        process.start()
        theirs.close()
    results = [outputs for ours, _ in ends if (outputs := ours.recv())]
    for outputs in results[1:]:
        np.testing.assert_equal(outputs, results[0])

    seconds: list[list[float]] = [[] for _ in contenders]
    for _ in range(turns):
        for times, (ours, _) in zip(seconds, ends, strict=True):
            ours.send(True)
            times.append(ours.recv())
    for process, (ours, _) in zip(processes, ends, strict=True):
        ours.send(False)
        process.join()
    return [statistics.median(times) for times in seconds]


def _serve(make: Callable[[], Work], parent: Connection, threads: int) -> None:
    torch.set_num_threads(threads)
    work = make()
    outputs = work.outputs(work.run(work.prepare())) if work.outputs else []
    parent.send([np.asarray(output) for output in outputs])
    while parent.recv():
        times = []
        for _ in range(work.repeats):
            argument, started = work.prepare(), time.perf_counter()
            work.run(argument)
            times.append(time.perf_counter() - started)
        parent.send(statistics.median(times) / work.share)


def read(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Touch every page, so that memory that is only promised to be zero costs what it will cost."""
    for tensor in tensors:
        tensor.numpy().ravel("K")[:: 1024 // tensor.element_size()].tobytes()
    return tensors

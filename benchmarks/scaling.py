"""The cost of planning an epoch, and how time and memory grow at ten times the data."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from collatekit import BucketBatchSampler, BucketStream, Collate, Pack, Pad
from collatekit.arrow import ArrowDataset

from .race import Row, Work, race


def planning(count: int) -> Work:
    sizes = np.random.default_rng(0).lognormal(5, 0.5, (count, 2)).astype(int)
    return Work(lambda _: sum(1 for _ in BucketBatchSampler(sizes, batch_size=32)))


def sorting(count: int) -> Work:
    numbers = np.random.default_rng(0).random(count)
    return Work(lambda _: np.argsort(numbers, kind="stable"))


def padding(count: int) -> Work:
    samples = [[7] * length for length in np.random.default_rng(0).integers(5, 61, count)]
    return Work(lambda _: Pad()(samples).mask, repeats=20)


def streaming(count: int) -> Work:
    def run(_: None) -> int:
        return sum(
            1 for _ in BucketStream(([7] * (i % 60) for i in range(count)), len, batch_size=32)
        )

    return Work(run)


def arrow_epoch(count: int) -> Work:
    offsets = np.cumsum([0, *np.random.default_rng(0).integers(1, 20, count)])
    dataset = ArrowDataset(
        pa.table({"ids": pa.ListArray.from_arrays(offsets, np.arange(offsets[-1]))})
    )
    batches = np.array_split(np.random.default_rng(0).permutation(count), count // 256)
    collate = Collate({"ids": Pack()})
    return Work(
        lambda _: sum(len(collate(dataset.__getitems__(b.tolist()))["ids"]) for b in batches)
    )


def peak_bytes(work: Work) -> int:
    """Of Python and NumPy, beyond the data itself."""
    tracemalloc.start()
    work.run(None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def rows() -> Iterator[Row]:
    ours, argsort = race([partial(planning, 10**6), partial(sorting, 10**6)], turns=3)
    yield Row(
        "planning an epoch of a million 2-D sizes",
        "a stable `np.argsort` of a million floats",
        f"**{ours / argsort:.0f}× its time** ({ours:.1f} s)",
    )
    jobs: list[tuple[str, Callable[[int], Work], int]] = [
        ("planning an epoch", planning, 50_000),
        ("`Pad` on one batch", padding, 256),
        ("a pass of `BucketStream`", streaming, 30_000),
        ("an epoch of `ArrowDataset`", arrow_epoch, 100_000),
    ]
    for name, make, count in jobs:
        small, large = race([partial(make, count), partial(make, 10 * count)], turns=3)
        memory = peak_bytes(make(10 * count)) / peak_bytes(make(count))
        value = f"{large / small:.1f}× the time, {memory:.1f}× the peak memory"
        yield Row(f"{name}, {10 * count:,} samples", f"{count:,} samples", value)

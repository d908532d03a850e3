"""Packing beside TRL's, attention on a `Packed` beside padded attention, and micro-batches."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from collatekit import MicroBatches, Pack, PackBatchSampler, Pad, attention

from .race import Row, Work, race, speedup
from .scaling import sorting

BUDGET, HEADS, SIZE = 2048, 4, 64


def lengths(count: int, seed: int = 0) -> np.ndarray:
    return np.random.default_rng(seed).lognormal(5, 0.8, count).clip(8, 1024).astype(int)


def our_rows(count: int) -> Work:
    sizes = lengths(count)
    return Work(lambda _: sum(1 for _ in PackBatchSampler(sizes, budget=BUDGET)))


def trl_rows(count: int) -> Work:
    """TRL also copies the tokens, which `Pack` does batch by batch. They are one byte each here."""
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    offsets = np.cumsum([0, *lengths(count)])
    tokens = pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))
    dataset = datasets.Dataset(pa.table({"input_ids": tokens}))
    return Work(lambda _: len(pack_dataset(dataset, BUDGET, "bfd")))


def attending(packed: bool) -> Work:
    """One layer's training step: projection, attention, and the backward pass."""
    torch.manual_seed(0)
    samples = [torch.randn(length, HEADS * SIZE) for length in lengths(64)]
    project = torch.nn.Linear(HEADS * SIZE, 3 * HEADS * SIZE)
    rows, padded = Pack()(samples), Pad()(samples)

    def without_padding() -> Tensor:
        parts = project(rows.values).unflatten(1, (3, HEADS, SIZE)).unbind(1)
        return attention(*map(rows.with_values, parts)).values

    def with_mask() -> Tensor:
        q, k, v = project(padded.data).unflatten(2, (3, HEADS, SIZE)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, padded.mask[:, None, None])
        return mixed.transpose(1, 2)[padded.mask]

    def step(_: None) -> Any:
        loss = (without_padding if packed else with_mask)().square().mean()
        loss.backward()
        return loss.detach()

    return Work(step, outputs=lambda loss: [float(f"{loss:.3g}")])


def padding_left(parts: list[Any]) -> float:
    return 1 - sum(int(x.lengths.sum()) for x in parts) / sum(x.data.numel() for x in parts)


def rows() -> Iterator[Row]:
    count = 200_000
    fills = [lengths(count).sum() / BUDGET / make(count).run(None) for make in (our_rows, trl_rows)]
    work, beside = f"`PackBatchSampler` on {count:,} lengths", "TRL's `pack_dataset`"
    yield Row(f"rows filled by {work}", beside, "**{:.2%}** against {:.2%}".format(*fills))
    yield speedup(work, beside, *race([partial(our_rows, count), partial(trl_rows, count)], 3))

    ours, argsort = race([partial(our_rows, 10**6), partial(sorting, 10**6)], turns=3)
    value = f"**{ours / argsort:.0f}× its time** ({ours:.1f} s)"
    yield Row("packing a million lengths", "a stable `np.argsort` of a million floats", value)

    times = race([partial(attending, True), partial(attending, False)], turns=3, threads=2)
    yield speedup("a training step of `attention` on 64 lengths", "padding and a mask", *times)

    split = MicroBatches(Pad(), len, budget=BUDGET)
    batches = [[torch.zeros(length) for length in lengths(64, seed)] for seed in range(100)]
    shares = np.mean([[padding_left(split(b)), padding_left([Pad()(b)])] for b in batches], axis=0)
    value = "**{:.1%}** against {:.1%}".format(*shares)
    yield Row("padding left by `MicroBatches` in 64 lengths", "the whole batch", value)

"""The other ways to batch, made with `collatekit`, and one form of them all for the model."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from collatekit import Collate, Pack, Packed, Pad, Padded, Stack
from examplekit import ranks
from examplekit.args import TrainArgs
from examplekit.batching import batch_sampler, share_out, too_few_for_ranks
from examplekit.loop import View
from sparse_tuples.same_size import SameSizeBatchSampler


def make_sampler(
    strategy: str, args: TrainArgs, sizes: Sequence[int], training: bool
) -> Iterable[list[int]]:
    """Batches of equal size where the strategy needs that, and else of similar size."""
    if strategy != "same-size":
        return batch_sampler(args, sizes, training)
    settings = sizes, args.batch_size, args.budget, args.seed
    if not training:
        return share_out(SameSizeBatchSampler(*settings))
    try:
        return SameSizeBatchSampler(*settings, rank=ranks.rank(), world_size=ranks.count())
    except ValueError:
        raise too_few_for_ranks(len(sizes)) from None


def make_collate(strategy: str) -> Collate:
    """Paths count through the tuples: "0.2" is the ids, "0.4" the weights and "1" the target."""
    rule = {"pack": Pack, "pad": Pad, "same-size": Stack}[strategy]
    floats = dict.fromkeys(["0.0", "0.1", "0.3", "1"], Stack(torch.float32))
    return Collate({"0.2": rule(dtype=torch.int64), "0.4": rule(dtype=torch.float32), **floats})


def to_inputs(batch: Any) -> tuple[dict[str, Tensor], Tensor]:
    """The model's arguments, and the target."""
    if isinstance(batch, dict):  # from collate.py
        return {name: batch[name] for name in batch if name != "target"}, batch["target"]
    (count, span, ids, entropy, weights), target = batch
    if isinstance(ids, Packed):
        inputs = {"ids": ids.values, "weights": weights.values, "offsets": ids.offsets}
    elif isinstance(ids, Padded):
        inputs = {"ids": ids.data, "weights": weights.data, "mask": ids.mask}
    else:
        inputs = {"ids": ids, "weights": weights}
    return inputs | {"scalars": torch.stack([count, span, entropy], dim=1)}, target


def view(batch: Any) -> View:
    """For the share of padding, and for batch.png."""
    inputs, _ = to_inputs(batch)
    if "offsets" in inputs:
        return {name: Packed(inputs[name], inputs["offsets"]) for name in ("ids", "weights")}
    real = inputs.get("mask", torch.ones_like(inputs["ids"]))
    return {name: Padded(inputs[name], real.sum(1, keepdim=True)) for name in ("ids", "weights")}

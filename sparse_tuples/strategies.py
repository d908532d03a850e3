"""The other ways to batch, and their flags. Each makes batches that name the model's arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Sampler

import examplekit as kit
from collatekit import Collate, Pack, Packed, Pad, Padded, Stack
from examplekit.loop import View

from .collate import collate
from .data import DataArgs, SparseDataset
from .same_size import SameSizeBatchSampler


def make_collate(strategy: str) -> Collate:
    """Paths count through the tuples: "0.2" is the ids, "0.4" the weights and "1" the target."""
    rule = {"pack": Pack, "pad": Pad, "same-size": Stack}[strategy]
    floats = dict.fromkeys(["0.0", "0.1", "0.3", "1"], Stack(torch.float32))
    return Collate({"0.2": rule(dtype=torch.int64), "0.4": rule(dtype=torch.float32), **floats})


def collate_as(strategy: str, records: Sequence[Any]) -> dict[str, Tensor]:
    """With collatekit. For "pack", this is the batch that collate.py makes."""
    (count, span, ids, entropy, weights), target = make_collate(strategy)(records)
    batch = {"scalars": torch.stack([count, span, entropy], dim=1), "target": target}
    if strategy == "pack":
        return batch | {"ids": ids.values, "weights": weights.values, "offsets": ids.offsets}
    if strategy == "pad":
        return batch | {"ids": ids.data, "weights": weights.data, "mask": ids.mask}
    return batch | {"ids": ids, "weights": weights}  # records of the same size need neither


@dataclass
class StrategyArgs(DataArgs):
    strategy: Literal["pack", "same-size", "pad"] = "pack"
    """Join the ids end to end, batch records of equal size, or pad with a mask."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_bucket and self.strategy == "same-size":
            raise kit.UserError("--strategy same-size groups by size, so drop --no-bucket.")


def is_asked_for(args: StrategyArgs) -> bool:
    """Whether the flags ask for other batches than those that fixed.py makes."""
    return args.strategy != "pack" or args.no_bucket or args.collatekit


def make_loader(dataset: SparseDataset, args: StrategyArgs, training: bool) -> DataLoader[Any]:
    sampler: Sampler[list[int]]
    if args.strategy == "same-size":
        rank, world_size = kit.rank_and_world_size(training)
        sampler = SameSizeBatchSampler(
            dataset.sizes, args.batch_size, args.budget, args.seed, rank, world_size
        )
    else:
        sampler = kit.batch_sampler(args, dataset.sizes, training)
    is_plain = args.strategy == "pack" and not args.collatekit
    return DataLoader(
        dataset,
        batch_sampler=sampler,
        collate_fn=collate if is_plain else partial(collate_as, args.strategy),
        num_workers=args.num_workers,
        pin_memory=args.pin_memory,
    )


def view(batch: dict[str, Tensor]) -> View:
    """Any strategy's batch, for the share of padding and for batch.png."""
    if "offsets" in batch:
        return {name: Packed(batch[name], batch["offsets"]) for name in ("ids", "weights")}
    real = batch.get("mask", torch.ones_like(batch["ids"]))
    return {name: Padded(batch[name], real.sum(1, keepdim=True)) for name in ("ids", "weights")}

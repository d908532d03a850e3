"""Train a regression model on sparse records, packed, grouped by size or padded."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from collatekit import Collate, Pack, Packed, Pad, Padded, Stack
from examplekit.args import TrainArgs, parse_training
from examplekit.batching import batch_sampler, per_sample
from examplekit.errors import UserError, note, run_command
from examplekit.loop import Task, View
from examplekit.run import Run
from examplekit.splits import complete
from sparse_tuples.collate import collate as plain_collate
from sparse_tuples.data import SparseDataset, known_ids
from sparse_tuples.model import BagRegressor
from sparse_tuples.readers import ReaderArgs, read_records
from sparse_tuples.records import Record
from sparse_tuples.same_size import same_size_sampler
from sparse_tuples.scores import score
from sparse_tuples.synthetic import synthetic_splits


@dataclass
class Args(ReaderArgs, TrainArgs):
    """Train a regression model on records ((count, span, ids, entropy, weights), target)."""

    example = "sparse_tuples"

    strategy: Literal["pack", "same-size", "pad"] = "pack"
    """Join the ids end to end, batch records of equal size, or pad with a mask."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_default_strategy_for_plain(self.strategy, "pack")
        if self.no_bucket and self.strategy == "same-size":
            raise UserError("--strategy same-size groups by size, so drop --no-bucket.")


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


def loss(model: BagRegressor, batch: Any) -> tuple[Tensor, int]:
    inputs, target = to_inputs(batch)
    return model.losses(model(**inputs), target).sum(), len(target)


def evaluate(model: BagRegressor, loader: Any) -> dict[str, float]:
    predictions = per_sample(model, loader, lambda batch: model(**to_inputs(batch)[0]).tolist())
    targets = Stack(torch.float32)([target for _, target in loader.dataset.records])
    return score(torch.tensor(predictions), targets)


def view(batch: Any) -> View:
    inputs, _ = to_inputs(batch)
    if "offsets" in inputs:
        return {name: Packed(inputs[name], inputs["offsets"]) for name in ("ids", "weights")}
    real = inputs.get("mask", torch.ones_like(inputs["ids"]))
    return {name: Padded(inputs[name], real.sum(1, keepdim=True)) for name in ("ids", "weights")}


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_training(Args, argv)
    run = Run(args, default_epochs=15 if args.data else 8)
    found = read_records(Path(args.data), args) if args.data else synthetic_splits()
    splits = complete(found, args.seed, args.limit)
    ids, targets = known_ids(splits.train), len(splits.train[0][1])
    print(
        f"read {args.data or 'synthetic records'}: {len(ids):,} distinct ids, {targets} target(s)"
    )

    def loader(records: list[Record], training: bool = False) -> DataLoader[Any]:
        dataset = SparseDataset(records)
        make_sampler = same_size_sampler if args.strategy == "same-size" else batch_sampler
        return DataLoader(
            dataset,
            batch_sampler=make_sampler(args, dataset.sizes, training),
            collate_fn=plain_collate if args.plain else make_collate(args.strategy),
            num_workers=args.num_workers,
            pin_memory=run.pin_memory,
        )

    train, validation = loader(splits.train, training=True), loader(splits.validation)
    inputs, target = to_inputs(make_collate("pack")(splits.train))

    def task(ids: Tensor) -> Task:
        model = BagRegressor(ids, targets)
        model.fit_scales(inputs["scalars"], target)
        return Task(model, train, validation, loss, evaluate, view)

    # A model that knows no ids is the same model on the three scalars alone.
    with_ids, scalars_alone = task(ids), task(ids[:0])
    run.train(with_ids, splits, setup={"targets": targets})
    test = loader(splits.test)
    scores = {"test": run.test(test), "baseline": run.train_aside("baseline", scalars_alone, test)}
    if len({tuple(target) for _, target in splits.test}) == 1:
        note("no target varies in the test split, so R² is undefined and is given as 0")
    run.finish(scores, baseline="the three scalars alone")


if __name__ == "__main__":
    run_command(main)

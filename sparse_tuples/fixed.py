"""Train a regression model on sparse records, packed, grouped by size or padded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import DataLoader

import examplekit as kit
from sparse_tuples.collate import collate
from sparse_tuples.data import (
    DataArgs,
    Record,
    SparseDataset,
    counted_from,
    known_ids,
    load_splits,
    target_origin,
)
from sparse_tuples.model import BagRegressor
from sparse_tuples.scores import score
from sparse_tuples.strategies import make_collate, make_sampler, to_inputs, view


def fit(training: kit.Training, train: DataLoader[Any], validation: DataLoader[Any]) -> None:
    for _ in training.epochs():  # those that are left, after --resume
        for batch in training.batches(train):  # on the device, with the gradients cleared
            with training.autocast():  # with --amp
                total, count = loss(training.model, batch)  # summed over the records
            total.backward()
            training.step(total, count)  # divides by the count, clips, and updates
            training.count_padding(view(batch))
        training.end_epoch(evaluate(training.average, validation))  # saves and logs


def loss(model: BagRegressor, batch: Any) -> tuple[Tensor, int]:
    inputs, target = to_inputs(batch)
    return model.losses(model(**inputs), target).sum(), len(target)


def evaluate(model: BagRegressor, loader: Any) -> dict[str, float]:
    def beside_targets(model: BagRegressor, batch: Any) -> list[Any]:
        inputs, target = to_inputs(batch)
        return list(zip(model(**inputs).tolist(), target.tolist(), strict=True))

    predictions, targets = zip(*kit.predict(model, loader, beside_targets), strict=True)
    return score(torch.tensor(predictions), torch.tensor(targets))


@dataclass
class Args(DataArgs):
    """Train a regression model on records ((count, span, ids, entropy, weights), target)."""

    example = "sparse_tuples"

    strategy: Literal["pack", "same-size", "pad"] = "pack"
    """Join the ids end to end, batch records of equal size, or pad with a mask."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_default_strategy_for_plain(self.strategy, "pack")
        if self.no_bucket and self.strategy == "same-size":
            raise kit.UserError("--strategy same-size groups by size, so drop --no-bucket.")


def main(argv: Sequence[str] | None = None) -> None:
    args = kit.parse_training(Args, argv)
    run = kit.Run(args, default_epochs=15 if args.data else 8)
    splits = load_splits(args)
    ids, targets = known_ids(splits.train), len(splits.train[0][1])
    name = args.data or "synthetic records"
    print(f"read {name}: {len(ids):,} distinct ids, {targets} target(s)")
    plain = args.strategy == "pack" and not args.collatekit
    origin = target_origin(args, splits.train)

    def loader(records: list[Record], training: bool = False) -> DataLoader[Any]:
        dataset = SparseDataset(counted_from(origin, records))
        return DataLoader(
            dataset,
            batch_sampler=make_sampler(args.strategy, args, dataset.sizes, training),
            collate_fn=collate if plain else make_collate(args.strategy),
            num_workers=args.num_workers,
            pin_memory=run.pin_memory,
        )

    # The baseline knows no ids: it is the same model on the three scalars alone.
    model, scalars_alone = BagRegressor(ids, targets), BagRegressor(ids[:0], targets)
    everything = collate(counted_from(origin, splits.train))
    model.fit_scales(everything["scalars"], everything["target"])
    scalars_alone.fit_scales(everything["scalars"], everything["target"])

    train, validation = loader(splits.train, training=True), loader(splits.validation)
    training = run.start(model, splits, setup={"targets": targets, "origin": origin})
    fit(training, train, validation)
    baseline = run.start_aside("baseline", scalars_alone)
    fit(baseline, train, validation)

    test = loader(splits.test)
    scores = {
        "test": evaluate(training.best_model(), test),
        "baseline": evaluate(baseline.best_model(), test),
    }
    if len({tuple(target) for _, target in splits.test}) == 1:
        kit.note("no target varies in the test split, so R² is undefined and is given as 0")
    run.show_batch(view(kit.ordinary_batch(train)))
    run.finish(scores, baseline="the three scalars alone")


if __name__ == "__main__":
    kit.run_command(main)

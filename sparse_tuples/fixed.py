"""Train the regression model of model.py on packed batches of sparse records.

python -m sparse_tuples.fixed                       # on synthetic records
python -m sparse_tuples.fixed --data records.svm    # on your own
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

import examplekit as kit
from collatekit import BucketBatchSampler
from sparse_tuples import strategies
from sparse_tuples.collate import collate
from sparse_tuples.data import SparseDataset, counted_from, known_ids, load_splits, target_origin
from sparse_tuples.model import BagRegressor


@dataclass
class Args(strategies.StrategyArgs):
    """Train a regression model on records ((count, span, ids, entropy, weights), target)."""

    example = "sparse_tuples"


def make_loader(dataset: SparseDataset, args: Args, training: bool = False) -> DataLoader[Any]:
    if strategies.is_asked_for(args):
        return strategies.make_loader(dataset, args, training)
    rank, world_size = kit.rank_and_world_size(training)  # 0 and 1, unless under torchrun
    # Packed batches have no padding to save. Here the sampler serves --budget and torchrun.
    sampler = BucketBatchSampler(
        dataset.sizes,
        batch_size=args.batch_size,
        budget=kit.budget(args, dataset.sizes),  # the most ids in a batch, or None
        shuffle=training,
        seed=args.seed,
        rank=rank,
        world_size=world_size,
    )
    return DataLoader(
        dataset,
        batch_sampler=sampler,
        collate_fn=collate,
        num_workers=args.num_workers,
        pin_memory=args.pin_memory,
    )


def forward(model: BagRegressor, batch: dict[str, Tensor]) -> Tensor:
    """[B, K]. The batch's keys, but for the target, are the names of the model's arguments."""
    return model(**{name: value for name, value in batch.items() if name != "target"})


def loss(model: BagRegressor, batch: dict[str, Tensor]) -> tuple[Tensor, int]:
    """The loss summed over the records, and their number."""
    per_record = model.losses(forward(model, batch), batch["target"])
    return per_record.sum(), len(per_record)


def fit(training: kit.Training, train: DataLoader[Any], validation: DataLoader[Any]) -> None:
    for _ in training.epochs():  # those that are left, after --resume
        for batch in training.batches(train):  # on the device, with the gradients cleared
            with training.autocast():  # with --amp
                total, count = loss(training.model, batch)
            total.backward()
            training.step(total, count)  # divides by the count, clips, and calls optimizer.step()
            training.count_padding(strategies.view(batch))
        training.end_epoch(evaluate(training.average, validation))  # saves and logs


def evaluate(model: BagRegressor, loader: Any) -> dict[str, float]:
    rows = kit.predict(model, loader, lambda model, batch: forward(model, batch).tolist())
    return score(torch.tensor(rows), collate(loader.dataset.records)["target"])


def score(predictions: Tensor, targets: Tensor) -> dict[str, float]:
    """R² is the mean over the targets that vary, and 0 if none does. Both inputs are [N, K]."""
    errors, targets = predictions.double() - targets.double(), targets.double()
    varies = targets.amax(0) > targets.amin(0)
    explained = 1 - errors.square().mean(0) / targets.var(0, correction=0)
    return {
        "r2": explained[varies].mean().item() if varies.any() else 0.0,
        "mae": errors.abs().mean().item(),
    }


def main(argv: Sequence[str] | None = None) -> None:
    args = kit.parse_training(Args, argv)
    run = kit.Run(args, default_epochs=15 if args.data else 8)
    splits = load_splits(args)
    ids, targets = known_ids(splits.train), len(splits.train[0][1])
    name = args.data or "synthetic records"
    print(f"read {name}: {len(ids):,} distinct ids, {targets} target(s)")
    origin = target_origin(args, splits.train)  # taken off, so that large targets fit float32
    train_records = counted_from(origin, splits.train)
    train = make_loader(SparseDataset(train_records), args, training=True)
    validation = make_loader(SparseDataset(counted_from(origin, splits.validation)), args)
    test = make_loader(SparseDataset(counted_from(origin, splits.test)), args)

    def model_and_optimizer(ids: Tensor) -> tuple[BagRegressor, torch.optim.Optimizer]:
        model, everything = BagRegressor(ids, targets), collate(train_records)
        model.fit_scales(everything["scalars"], everything["target"])
        return model, torch.optim.AdamW(model.parameters(), args.lr, weight_decay=0.1, fused=True)

    model, optimizer = model_and_optimizer(ids)
    # The baseline knows no ids: it is the same model on the three scalars alone.
    baseline = run.start_aside("baseline", *model_and_optimizer(ids[:0]))
    training = run.start(model, splits, {"targets": targets, "origin": origin}, optimizer)
    fit(training, train, validation)
    fit(baseline, train, validation)

    scores = {
        "test": evaluate(training.best_model(), test),
        "baseline": evaluate(baseline.best_model(), test),
    }
    if len({tuple(target) for _, target in splits.test}) == 1:
        kit.note("no target varies in the test split, so R² is undefined and is given as 0")
    run.show_batch(strategies.view(kit.ordinary_batch(train)))
    run.finish(scores, baseline="the three scalars alone")


if __name__ == "__main__":
    kit.run_command(main)

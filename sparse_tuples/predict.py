"""Predict the targets of records with a saved run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
import tyro

from collatekit import predict
from examplekit.args import PredictArgs, parse_prediction
from examplekit.errors import run_command
from examplekit.run_folder import load_trained
from sparse_tuples.collate import collate
from sparse_tuples.data.readers import ReaderArgs, read_file
from sparse_tuples.model import BagRegressor


@dataclass
class Args(ReaderArgs, PredictArgs):
    """Print one line of numbers per record."""

    inputs: tyro.conf.Positional[tuple[str, ...]] = ()
    """Files of records, with targets or without."""


def forward(model: BagRegressor, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    scalars, shares = batch["scalars"].double(), batch["weights"].double()
    return model(scalars, batch["ids"], shares, batch["offsets"])


def digits(origin: float, scale: float) -> int:
    """Seven, and more for a target that lies far from 0 beside its spread."""
    if origin == 0:
        return 7
    more = int(math.log10(max(1, abs(origin) / scale))) if scale else math.inf
    return int(min(7 + more, 15))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_prediction(Args, argv)
    setup, weights = load_trained(args.run, "sparse_tuples")
    model = BagRegressor(weights["known_ids"], setup["targets"])
    model.load_state_dict(weights)
    # In float64, so that rounding, which does vary with the batch, stays out of the printed digits.
    model.double().eval()

    placed = [record for name in args.inputs for record in read_file(Path(name), args)]
    records = [(features, ()) for _, (features, _) in placed]
    origin = setup.get("origin", [0.0] * setup["targets"])
    precision = list(map(digits, origin, model.target_scale.tolist()))
    # Packed batches have no padding, so there is nothing to gain from giving their sizes.
    for prediction in predict(model, records, collate, batch_size=args.batch_size, forward=forward):
        values = prediction + torch.tensor(origin, dtype=torch.float64)
        print(" ".join(f"{x:.{n}g}" for x, n in zip(values.tolist(), precision, strict=True)))


if __name__ == "__main__":
    run_command(main)

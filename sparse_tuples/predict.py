"""Predict the targets of records with a saved run."""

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
from sparse_tuples.model import BagRegressor
from sparse_tuples.readers import ReaderArgs, read_file


@dataclass
class Args(ReaderArgs, PredictArgs):
    """Print one line of numbers per record."""

    inputs: tyro.conf.Positional[tuple[str, ...]] = ()
    """Files of records, with targets or without."""


def forward(model: BagRegressor, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    scalars, shares = batch["scalars"].double(), batch["weights"].double()
    return model(scalars, batch["ids"], shares, batch["offsets"])


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_prediction(Args, argv)
    setup, weights = load_trained(args.run, "sparse_tuples")
    model = BagRegressor(weights["known_ids"], setup["targets"])
    model.load_state_dict(weights)
    # In float64, so that rounding, which does vary with the batch, stays out of the printed digits.
    model.double().eval()

    placed = [record for name in args.inputs for record in read_file(Path(name), args)]
    records = [(features, ()) for _, (features, _) in placed]
    # Packed batches have no padding, so there is nothing to gain from giving their sizes.
    for prediction in predict(model, records, collate, batch_size=args.batch_size, forward=forward):
        print(" ".join(f"{value:.7g}" for value in prediction.tolist()))


if __name__ == "__main__":
    run_command(main)

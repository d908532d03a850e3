"""Predict the targets of records with a saved run.

python -m sparse_tuples.predict --run runs/mine records.svm
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor

import collatekit
from examplekit.args import PredictArgs, parse_prediction
from examplekit.errors import run_command
from examplekit.run_folder import load_trained
from sparse_tuples.collate import collate
from sparse_tuples.data.readers import ReaderArgs, read_file
from sparse_tuples.data.records import make_record
from sparse_tuples.model import BagRegressor


class TrainedRun:
    """The best epoch of the run in `folder`, as `model`."""

    def __init__(self, folder: str | Path) -> None:
        setup, weights = load_trained(Path(folder), "sparse_tuples")
        self.model = BagRegressor(weights["known_ids"], setup["targets"])
        self.model.load_state_dict(weights)
        # In float64, so that rounding, which does vary with the batch, stays out of the results.
        self.model.double().eval()
        # Training took this off the targets, so that they fit float32.
        self.origin = setup.get("origin", [0.0] * setup["targets"])
        self.model.target_mean += torch.tensor(self.origin, dtype=torch.float64)

    def predict(self, records: Sequence[Any], batch_size: int = 32) -> list[Tensor]:
        """The predicted targets of each record, [K]. A record's own target is ignored."""
        checked = []
        for index, ((count, span, ids, entropy, weights), _) in enumerate(records):
            ids, weights = np.asarray(ids).tolist(), np.asarray(weights).tolist()
            scalars = float(count), float(span), float(entropy)
            checked.append(make_record(f"record {index}", ids, weights, [], scalars))
        # Packed batches have no padding, so there is nothing to gain from giving their sizes.
        return collatekit.predict(
            self.model, checked, collate, batch_size=batch_size, forward=forward
        )


def forward(model: BagRegressor, batch: dict[str, Tensor]) -> Tensor:
    scalars, shares = batch["scalars"].double(), batch["weights"].double()
    return model(scalars, batch["ids"], shares, batch["offsets"])


@dataclass
class Args(ReaderArgs, PredictArgs):
    """Print one line of numbers per record."""

    inputs: tyro.conf.Positional[tuple[str, ...]] = ()
    """Files of records, with targets or without."""


def digits(origin: float, scale: float) -> int:
    """Seven, and more for a target that lies far from 0 beside its spread."""
    if origin == 0:
        return 7
    more = int(math.log10(max(1, abs(origin) / scale))) if scale else math.inf
    return int(min(7 + more, 15))


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_prediction(Args, argv)
    run = TrainedRun(args.run)
    records = [record for name in args.inputs for _, record in read_file(Path(name), args)]
    precision = list(map(digits, run.origin, run.model.target_scale.tolist()))
    for values in run.predict(records, args.batch_size):
        print(" ".join(f"{x:.{n}g}" for x, n in zip(values.tolist(), precision, strict=True)))


if __name__ == "__main__":
    run_command(main)

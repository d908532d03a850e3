"""Classify image files with a saved run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

# What is imported and not used is here for programs that name it by this module.
from collatekit import predict
from examplekit.args import PredictArgs, parse_prediction
from examplekit.errors import printable, run_command
from examplekit.older_runs import reading_as
from examplekit.run_folder import load_trained
from image_variable_size.data import ImageDataset
from image_variable_size.data.image_files import ImageFile
from image_variable_size.data.readers import require_channels
from image_variable_size.fixed import likeliest
from image_variable_size.stock import make_model
from image_variable_size.strategies import make_collate

PIXELS_PER_BATCH = 2**22  # so that a few large photos don't exhaust the memory


@dataclass
class Args(PredictArgs):
    """Print one class name per image."""

    inputs: tyro.conf.Positional[tuple[str, ...]] = ()
    """Image or array files. They are shrunk or resized as in training."""


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_prediction(Args, argv)
    setup, weights = load_trained(args.run, "image_variable_size")
    model = make_model(setup["model"], setup["channels"], len(setup["classes"]))
    model.load_state_dict(weights)
    # In float64, so that rounding, which does vary with the batch, can't tip a close call.
    model.double().eval()

    options = setup["max_side"], setup.get("channels_first", False)
    with reading_as(setup["first_version"]):
        files = [ImageFile.from_header(Path(name), "", *options) for name in args.inputs]
    require_channels(files, setup["channels"], "the model was trained on")
    dataset = ImageDataset(files, classes=[""])
    budget = max(PIXELS_PER_BATCH, *(height * width for height, width in dataset.sizes))
    collate = make_collate(setup["strategy"], setup["size"])
    batching: dict[str, Any] = {"sizes": dataset.sizes, "batch_size": args.batch_size}
    for index in predict(model, dataset, collate, **batching, budget=budget, forward=likeliest):
        print(printable(setup["classes"][index]))


if __name__ == "__main__":
    run_command(main)

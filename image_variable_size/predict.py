"""Classify image files with a saved run.

python -m image_variable_size.predict --run runs/photos one.jpg two.png
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tyro
from torch import nn

import collatekit
from examplekit.args import PredictArgs, parse_prediction
from examplekit.errors import printable, require_list, run_command
from examplekit.older_runs import reading_as
from examplekit.run_folder import load_trained
from image_variable_size.data import ImageDataset
from image_variable_size.data.image_files import ImageFile
from image_variable_size.data.readers import require_channels
from image_variable_size.model import MaskedConvNet
from image_variable_size.stock import StockNet
from image_variable_size.strategies import pad_with_collatekit, resize_all

PIXELS_PER_BATCH = 2**22  # so that a few large photos don't exhaust the memory


class TrainedRun:
    """The best epoch of the run in `folder`: its `model`, and the names of its `classes`."""

    def __init__(self, folder: str | Path) -> None:
        self.setup, weights = load_trained(Path(folder), "image_variable_size")
        self.classes: list[str] = self.setup["classes"]
        self.model: nn.Module
        if self.setup["model"] is None:
            self.model = MaskedConvNet(self.setup["channels"], len(self.classes))
        else:
            self.model = StockNet(self.setup["model"], self.setup["channels"], len(self.classes))
        self.model.load_state_dict(weights)
        # In float64, so that rounding, which does vary with the batch, can't tip a close call.
        self.model.double().eval()

    def predict(self, paths: Sequence[str | Path], batch_size: int = 32) -> list[str]:
        """The class of each image or array file. It is read, shrunk and resized as in training."""
        require_list(paths)
        setup = self.setup
        options = setup["max_side"], setup.get("channels_first", False)
        with reading_as(setup["first_version"]):
            files = [ImageFile.from_header(Path(path), "", *options) for path in paths]
        require_channels(files, setup["channels"], "the model was trained on")
        dataset = ImageDataset(files, classes=[""])

        collate: Any = pad_with_collatekit
        if setup["strategy"] == "resize":
            collate = partial(resize_all, size=setup["size"])
        indices = collatekit.predict(
            self.model,
            dataset,
            collate,
            sizes=dataset.sizes,
            batch_size=batch_size,
            budget=max([PIXELS_PER_BATCH, *(height * width for height, width in dataset.sizes)]),
            forward=likeliest,
        )
        return [self.classes[index] for index in indices]


def likeliest(model: nn.Module, batch: dict[str, Any]) -> list[int]:
    return model(batch["x"].double(), batch["sizes"]).argmax(1).tolist()


@dataclass
class Args(PredictArgs):
    """Print one class name per image."""

    inputs: tyro.conf.Positional[tuple[str, ...]] = ()
    """Image or array files. They are shrunk or resized as in training."""


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_prediction(Args, argv)
    for name in TrainedRun(args.run).predict(args.inputs, args.batch_size):
        print(printable(name))


if __name__ == "__main__":
    run_command(main)

"""The two pictures in a run folder."""

import io
import math
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure  # not pyplot, which would want a display
from matplotlib.patches import Patch, Rectangle
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from collatekit import Packed, Padded

from .loop import View
from .run_folder import write_report

PADDING_COLOUR = "#f4a6a0"
MOST_SAMPLES = 32
MOST_LABELLED_COLUMNS = 20


def plot_curves(history: list[dict[str, float]], best_epoch: int, path: Path) -> None:
    names = [name for name in history[0] if name != "epoch"]
    figure = Figure(figsize=(3.4 * len(names), 2.8), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
        axes.plot([row["epoch"] for row in history], [row[name] for row in history], marker=".")
        axes.axvline(best_epoch, color="grey", linestyle=":", label="best epoch")
        axes.set(xlabel="epoch", title=name.replace("_", " "))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.legend()
    _save(figure, path)


def plot_batch(view: View, path: Path) -> None:
    """One batch as the model gets it: images in a grid, or a table per sequence field."""
    first = next(iter(view.values()))
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    if isinstance(first, list):
        _draw_images(figure, first, [image.shape[-2:] for image in first])
    elif isinstance(first, Padded) and len(first.dims) == 2:
        _draw_images(figure, first.unbind(), [first.data.shape[-2:]] * len(first))
    else:
        [row] = figure.subplots(1, len(view), squeeze=False)
        for axes, (name, part) in zip(row, view.items(), strict=True):
            assert not isinstance(part, list)
            _draw_sequences(axes, name, part)
    shown = "" if len(first) <= MOST_SAMPLES else f" (the first {MOST_SAMPLES} shown)"
    figure.suptitle(f"One training batch of {len(first)} samples{shown}")
    figure.legend(handles=[Patch(color=PADDING_COLOUR, label="padding")], loc="outside upper right")
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    figure.savefig(picture := io.BytesIO(), format=path.suffix[1:] or "png", dpi=100)
    write_report(path, picture.getvalue())


def _draw_images(figure: Figure, images: list[Tensor], frames: list[tuple[int, ...]]) -> None:
    images = images[:MOST_SAMPLES]
    columns = min(8, len(images))
    tallest, widest = np.max(frames, axis=0)
    for index, (image, (height, width)) in enumerate(zip(images, frames, strict=False)):
        axes = figure.add_subplot(math.ceil(len(images) / columns), columns, index + 1)
        # Any number of channels becomes three, each the mean of a third of them.
        bands = image.tensor_split(3) if len(image) >= 3 else [image] * 3
        pixels = np.stack([band.double().mean(0).numpy() for band in bands], axis=-1)
        axes.add_patch(Rectangle((-0.5, -0.5), width, height, color=PADDING_COLOUR, lw=0, zorder=0))
        axes.imshow((pixels - pixels.min()) / (np.ptp(pixels) or 1), zorder=1)
        axes.set(xlim=(-0.5, widest - 0.5), ylim=(tallest - 0.5, -0.5))
        axes.set_title(f"{image.shape[-1]}×{image.shape[-2]}", fontsize=8)
        axes.axis("off")


def _draw_sequences(axes: Axes, name: str, part: Padded | Packed) -> None:
    samples = [sample.tolist() for sample in part.unbind()[:MOST_SAMPLES]]
    if isinstance(part, Padded):
        width, title = part.data.shape[1], f"{name}, padded to {part.data.shape[1]}"
    else:
        width, title = max(map(len, samples)), f"{name}, packed: {len(part.values)} end to end"
    for row, values in enumerate(samples):
        axes.barh(row, len(values), left=0, height=0.9, color="#cfe2f3")
        if isinstance(part, Padded):
            axes.barh(row, width - len(values), left=len(values), height=0.9, color=PADDING_COLOUR)
        for column, value in enumerate(values if width <= MOST_LABELLED_COLUMNS else []):
            label = str(value) if abs(value) < 10**6 else f"{str(value)[:4]}…"
            label = f"{value:.2g}" if isinstance(value, float) else label
            axes.text(column + 0.5, row, label, ha="center", va="center", fontsize=6)
    axes.set(title=title, xlabel="position", ylabel="sample", xlim=(0, max(width, 1)))
    axes.set_ylim(len(samples) - 0.5, -0.5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True))

"""Score and speed, from the same runs, with batches of similar size beside random ones."""

import csv
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from examplekit.errors import UserError, note
from image_variable_size.gtsrb_subset import hold_out_validation

from .race import Row

SEEDS = (0, 1, 2)
COLOURS = {"bucketed": "#4a86c5", "random": "#e69138", "micro-batch": "#6aa84f"}


@dataclass
class Comparison:
    title: str
    example: str
    data: Path
    digits: int
    random_flags: tuple[str, ...] = ("--no-bucket",)
    beside: str = "random batches"
    ways: tuple[str, ...] = ("bucketed", "random")


@dataclass
class Result:
    test: float
    validation: list[float]  # after each epoch
    samples_per_second: float


def train(comparison: Comparison, way: str, seed: int, out: Path) -> Result:
    folder = out / f"{comparison.example}-{way}-{seed}"
    command = [sys.executable, "-m", f"{comparison.example}.fixed", "--data", str(comparison.data)]
    command += ["--seed", str(seed), "--out", str(folder), "--resume"]
    command += {"random": comparison.random_flags, "micro-batch": ("--strategy", way)}.get(way, ())
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    process = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")
    if process.returncode:
        raise UserError(f"The run in {folder} failed: {process.stderr[-1000:]}")
    metrics = json.loads((folder / "metrics.json").read_text())
    name, score = next(iter(metrics["test"].items()))
    with (folder / "history.csv").open() as file:
        curve = [float(row[f"validation_{name}"]) for row in csv.DictReader(file)]
    return Result(score, curve, metrics["samples_per_second"])


def summary(results: list[Result], digits: int) -> str:
    scores = [result.test for result in results]
    each = ", ".join(f"{score:.{digits}f}" for score in scores)
    return f"**{statistics.mean(scores):.{digits}f}** ({each})"


def speed(results: list[Result]) -> float:
    """The fastest run's, since whatever else the machine does can only slow a run down."""
    return max(result.samples_per_second for result in results)


def draw(axes: Axes, title: str, results: dict[str, list[Result]]) -> None:
    for way, runs in results.items():
        curves = np.array([run.validation for run in runs])  # [seeds, epochs]
        epochs, colour = np.arange(curves.shape[1]) + 1, COLOURS[way]
        axes.plot(epochs, curves.mean(0), color=colour, label=way)
        axes.fill_between(epochs, curves.min(0), curves.max(0), color=colour, alpha=0.25, lw=0)
    axes.set(title=title, xlabel="epoch", ylabel="on validation data")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend(loc="lower right")


def rows(data: Path, signs_folder: Path, out: Path = Path("runs/benchmarks")) -> Iterator[Row]:
    if not (signs_folder / "validation").exists():
        hold_out_validation(signs_folder)
    # One image at a time gives a random padded batch's gradient, without the time for its padding.
    unpadded = ("--no-bucket", "--strategy", "per-sample")
    comparisons = [
        Comparison(
            "accuracy on the GTSRB subset",
            "image_variable_size",
            signs_folder,
            3,
            unpadded,
            "random batches, one image at a time",
        ),
        Comparison(
            "chrF on Hinglish-TOP",
            "seq2seq_translation",
            data / "hinglish_top",
            1,
            ways=(*COLOURS,),
        ),
        Comparison("R² on the MassBank subset", "sparse_tuples", data / "massbank", 3),
    ]
    runs = out / "quality"
    if runs.exists():
        note(f"The runs in {runs} are resumed. After a change to the code, delete them first.")
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        started = [
            {way: [pool.submit(train, c, way, seed, runs) for seed in SEEDS] for way in c.ways}
            for c in comparisons
        ]
        for comparison, ways, axes in zip(comparisons, started, figure.subplots(1, 3), strict=True):
            results = {way: [job.result() for job in jobs] for way, jobs in ways.items()}
            draw(axes, comparison.title, results)
            random = results.pop("random")
            for way, ours in results.items():
                value = " against ".join(summary(r, comparison.digits) for r in (ours, random))
                value += f", at **{speed(ours) / speed(random):.1f}×** the speed"
                yield Row(f"{comparison.title}, {way}", comparison.beside, value)
    figure.savefig(out / "quality.png", dpi=100)

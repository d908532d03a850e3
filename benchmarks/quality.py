"""Test scores with batches of similar size and with random ones, over three seeds."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .race import Row

SEEDS = (0, 1, 2)


def score(example: str, flags: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", f"{example}.fixed", "--out", folder, *flags]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return next(iter(json.loads(Path(folder, "metrics.json").read_text())["test"].values()))


def rows(data: Path, signs_folder: Path) -> Iterator[Row]:
    jobs = [
        ("chrF on Hinglish-TOP", "seq2seq_translation", data / "hinglish_top", "--epochs 5"),
        ("R² on the MassBank subset", "sparse_tuples", data / "massbank", "--epochs 5"),
        (
            "accuracy on the GTSRB subset",
            "image_variable_size",
            signs_folder,
            "--epochs 3 --max-side 48",
        ),
    ]
    for name, example, folder, options in jobs:
        runs = [
            ["--data", str(folder), "--seed", str(seed), *options.split(), *extra]
            for extra in ([], ["--no-bucket"])
            for seed in SEEDS
        ]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            scores = list(pool.map(score, [example] * len(runs), runs))
        bucketed, random = (
            f"{statistics.mean(part):.3g} ({min(part):.3g} to {max(part):.3g})"
            for part in (scores[: len(SEEDS)], scores[len(SEEDS) :])
        )
        yield Row(f"{name}, bucketed, `{options}`", "`--no-bucket`", f"{bucketed} against {random}")

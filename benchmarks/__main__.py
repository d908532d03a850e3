"""Run the benchmarks, print the table in docs/performance.md, and draw its plot."""

import dataclasses
import json
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import tyro
from matplotlib.figure import Figure

from examplekit.errors import note, run_command

from . import collation, compiled, packing, quality, scaling, stream, tables, training
from .race import Row

Group = Literal[
    "collation", "tables", "scaling", "packing", "compiled", "stream", "training", "quality"
]

SYNTHETIC = {
    "collation": collation.rows,
    "scaling": scaling.rows,
    "packing": packing.rows,
    "compiled": compiled.rows,
    "stream": stream.rows,
}


@dataclass
class Args:
    """Measure collatekit beside its peers. Needs `pip install -e ".[benchmarks]"`."""

    data: Path | None = None
    """A folder with hinglish_top/, massbank/ and gtsrb_subset.tar.gz, for the rows on real data."""
    only: tuple[Group, ...] = get_args(Group)
    """The groups to run."""
    out: Path = Path("runs/benchmarks")
    """Where each group's rows, the plots and the quality group's runs are kept."""


def measure(group: Group, data: Path | None, out: Path = Args.out) -> Iterator[Row]:
    if group in SYNTHETIC:
        yield from SYNTHETIC[group]()
    elif group == "tables":
        yield from tables.epoch_rows(data) if data else ()
        yield from tables.memory_rows()
    elif data:
        with tempfile.TemporaryDirectory() as signs:
            with tarfile.open(data / "gtsrb_subset.tar.gz") as archive:
                archive.extractall(signs, filter="data")
            if group == "training":
                yield from training.rows(data, Path(signs))
            else:
                yield from quality.rows(data, Path(signs), out)


def plot(rows: list[Row], path: Path) -> None:
    ratios = {f"{r.work}\nbeside {r.beside}".replace("`", ""): r.ratio for r in rows if r.ratio}
    figure = Figure(figsize=(9, 1 + 0.5 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = ["#4a86c5" if ratio >= 1 else "#d9534f" for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [ratio - 1 for ratio in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.1f}×" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    limits = min([1, *ratios.values()]) / 2, max([1, *ratios.values()]) * 2
    axes.set(xscale="log", xlabel="times as fast", xlim=limits)
    axes.tick_params(axis="y", labelsize=8)
    axes.invert_yaxis()
    figure.savefig(path, dpi=100)


def main() -> None:
    args = tyro.cli(Args)
    if args.data is None:
        note("Without --data, the rows on real data are left out.")
    args.out.mkdir(parents=True, exist_ok=True)
    print("| work | beside | measured |\n| --- | --- | --- |")
    for group in args.only:
        rows = []
        for row in measure(group, args.data, args.out):
            print(f"| {row.work} | {row.beside} | {row.value} |", flush=True)
            rows.append(dataclasses.asdict(row))
        (args.out / f"{group}.json").write_text(json.dumps(rows, indent=2))
    files = [args.out / f"{group}.json" for group in get_args(Group)]
    saved = [row for file in files if file.exists() for row in json.loads(file.read_text())]
    kept = [Row(row["work"], row["beside"], row["value"], row["ratio"]) for row in saved]
    plot(kept, args.out / "performance.png")


if __name__ == "__main__":
    run_command(main)

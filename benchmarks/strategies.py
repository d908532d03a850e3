"""Draw the score and the speed of finished runs, grouped by their data: PICTURE RUN..."""

import json
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure

COLOURS = {"pad": "#4a86c5", "resize": "#e69138", "pack": "#6aa84f"}


def main(picture: str, *folders: str) -> None:
    groups: dict[str, list[tuple[str, float, float]]] = {}
    for folder in map(Path, folders):
        checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
        args, metrics = checkpoint["args"], json.loads((folder / "metrics.json").read_text())
        name, score = next(iter(metrics["test"].items()))
        data = Path(args["data"]).name if args["data"] else "synthetic"
        title = f"{checkpoint['example']}\n{data}: test {name}"
        groups.setdefault(title, []).append(
            (args["strategy"], score, metrics["samples_per_second"])
        )

    figure = Figure(figsize=(3.3 * len(groups), 5), layout="constrained")
    columns = figure.subplots(2, len(groups), squeeze=False).T
    for (top, bottom), (title, runs) in zip(columns, groups.items(), strict=True):
        names, scores, speeds = zip(*runs, strict=True)
        colours = [COLOURS.get(name, "#999999") for name in names]
        top.bar_label(top.bar(names, scores, color=colours), fmt="%.3f")
        bottom.bar_label(bottom.bar(names, speeds, color=colours), fmt="%.0f")
        top.set(title=title, ylim=(0, 1.15 * max(scores)))
        bottom.set(title="samples per second", ylim=(0, 1.15 * max(speeds)))
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])

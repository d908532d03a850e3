"""Show what the reader makes of your data.

python -m image_variable_size.data PATH
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from examplekit.args import parse, require_at_least
from examplekit.errors import printable, run_command

from .readers import ReaderArgs, read_images


@dataclass
class Args(ReaderArgs):
    """Show what the reader makes of a folder: one JSON line per image."""

    path: tyro.conf.Positional[Path]
    """A folder per class or a table of labels, for all images or for each split."""


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(Args, argv)
    require_at_least(args, max_side=1)
    for images in read_images(args.path, args).values():
        for image in images:
            shape = image.load().shape[::-1]  # decoded, so that a damaged file shows up here
            line = {"path": str(image.path), "label": image.label, "shape": shape}
            print(printable(json.dumps(line, ensure_ascii=False)))


if __name__ == "__main__":
    run_command(main)

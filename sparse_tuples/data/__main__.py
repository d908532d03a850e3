"""Show what the reader makes of your data.

python -m sparse_tuples.data PATH
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import tyro

from examplekit.args import parse
from examplekit.errors import run_command

from .readers import ReaderArgs, read_records


@dataclass
class Args(ReaderArgs):
    """Show what the reader makes of a file or folder: one JSON line per record."""

    path: tyro.conf.Positional[Path]
    """Printed tuples, JSON Lines, svmlight, Parquet or Arrow, or a folder of splits."""


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(Args, argv)
    for records in read_records(args.path, args).values():
        for (_, _, ids, _, weights), target in records:
            print(json.dumps({"ids": ids, "weights": weights.tolist(), "target": target.tolist()}))


if __name__ == "__main__":
    run_command(main)

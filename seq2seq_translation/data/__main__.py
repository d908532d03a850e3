"""Show what the reader makes of your data.

python -m seq2seq_translation.data PATH
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import tyro

from examplekit.args import parse
from examplekit.errors import printable, run_command

from .readers import ReaderArgs, read_pairs


@dataclass
class Args(ReaderArgs):
    """Show what the reader makes of a file or folder: one JSON line per pair."""

    path: tyro.conf.Positional[str]
    """A table or one side of parallel text, a folder of splits, or hinglish-top."""


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(Args, argv)
    for pairs in read_pairs(args.path, args).values():
        for source, target in pairs:
            line = json.dumps({"source": source, "target": target}, ensure_ascii=False)
            print(printable(line))


if __name__ == "__main__":
    run_command(main)

"""The `collatekit` command."""

import argparse
import importlib
import inspect
import os
import sys
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from .doctor import diagnose


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="collatekit")
    doctor = parser.add_subparsers(required=True, dest="command").add_parser(
        "doctor",
        help="say why a dataset doesn't batch, and write its Collate",
        description="Exits with 1 if the dataset has problems, and 2 if it can't be loaded.",
    )
    doctor.add_argument(
        "target",
        metavar="MODULE:NAME",
        help="a module or .py file, and in it a dataset, a DataLoader, or something that returns "
        "one when called with no arguments. The module is imported, so its code runs.",
    )
    doctor.add_argument("--batch-size", type=_positive, default=32, metavar="N")
    amount = doctor.add_mutually_exclusive_group()
    amount.add_argument("--max-samples", type=_positive, default=2000, metavar="N")
    amount.add_argument("--all", action="store_true", help="read every sample")
    args = parser.parse_args(argv)

    try:
        dataset = _load(args.target)
        limit = None if args.all else args.max_samples
        diagnosis = diagnose(dataset, batch_size=args.batch_size, max_samples=limit, progress=True)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # the user's module may raise anything
        print(f"error: {args.target}: {type(error).__name__}: {error}", file=sys.stderr)
        return 2
    print(diagnosis)
    return 1 if diagnosis.problems else 0


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text}")
    return int(text)


def _load(target: str) -> Any:
    module, _, name = target.rpartition(":")
    if not module or not name:
        raise ValueError(
            "name the dataset as MODULE:NAME, as in train:dataset or train.py:dataset."
        )
    folder = os.getcwd()  # an installed command doesn't look here by itself
    if module.endswith(".py"):
        folder, module = str(Path(module).resolve(strict=True).parent), Path(module).stem
    sys.path.insert(0, folder)
    arguments, sys.argv = sys.argv, [module]  # a training script may parse its flags on import
    try:
        found: Any = reduce(getattr, name.split("."), importlib.import_module(module))
    finally:
        sys.argv = arguments
    is_dataset = hasattr(found, "__getitem__") or hasattr(found, "__iter__")
    return found() if inspect.isclass(found) or (callable(found) and not is_dataset) else found


if __name__ == "__main__":
    sys.exit(main())

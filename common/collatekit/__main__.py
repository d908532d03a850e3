"""The `collatekit` command."""

import argparse
import importlib
import inspect
import os
import sys
import traceback
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from .doctor import diagnose
from .doctor.child import LoaderJob
from .doctor.script import diagnose_script

OTHER_WAYS = (
    "To examine a training script as it is, run: collatekit doctor -- SCRIPT [ARGS...]\n"
    "Or call collatekit.diagnose(loader) in it."
)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words else len(words)
    args, command = _parser().parse_args(words[:end]), words[end + 1 :]
    options = {"batch_size": args.batch_size, "progress": True}
    options["max_samples"] = None if args.all else args.max_samples
    try:
        if bool(command) == bool(args.target):
            code, report = 2, f"error: give either MODULE:NAME, or a script after --.\n{OTHER_WAYS}"
        elif command:
            job = LoaderJob(args.loader, options, with_model=not args.no_model)
            code, report = diagnose_script(command, job)
        else:
            diagnosis = diagnose(_load(args.target), **options)
            code, report = int(bool(diagnosis.problems)), str(diagnosis)
    except KeyboardInterrupt:
        return 130
    except (Exception, SystemExit) as error:  # the user's module may raise anything
        code, report = 2, f"error: {args.target}: {type(error).__name__}: {error}\n{OTHER_WAYS}"
        if command:  # a script fails in a process of its own, so this is our fault
            report = f"error: the doctor has a bug, and checked nothing.\n{traceback.format_exc()}"
    if hasattr(sys.stdout, "reconfigure"):  # an escape is the same key to Python, when pasted
        sys.stdout.reconfigure(errors="backslashreplace")
    print(report, file=sys.stderr if report.startswith("error:") else sys.stdout)
    return code


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="collatekit")
    doctor = parser.add_subparsers(required=True, dest="command").add_parser(
        "doctor",
        help="say why a loader fails, and on which line padding changes the results",
        usage="collatekit doctor [OPTIONS] (-- SCRIPT [ARGS...] | MODULE:NAME)",
        description="After --, a script (or -m MODULE) runs unchanged a few times, each time up to "
        "its first backward(). Exits with 1 if there are problems, and 2 if something couldn't "
        "be checked.",
    )
    doctor.add_argument(
        "target",
        nargs="?",
        metavar="MODULE:NAME",
        help="a module or .py file, and in it a dataset, a DataLoader, or something that returns "
        "one when called with no arguments. The module is imported, so its code runs.",
    )
    doctor.add_argument(
        "--loader", type=_positive, default=1, metavar="N", help="start at the script's Nth loader"
    )
    doctor.add_argument("--no-model", action="store_true", help="examine the loader alone")
    doctor.add_argument("--batch-size", type=_positive, metavar="N", help="for the padding shown")
    amount = doctor.add_mutually_exclusive_group()
    amount.add_argument("--max-samples", type=_positive, default=2000, metavar="N")
    amount.add_argument("--all", action="store_true", help="read every sample")
    return parser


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

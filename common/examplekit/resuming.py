"""The splits that a saved run had, and whether it may go on with these flags and this data."""

import json
from collections.abc import Callable, Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

from .args import TrainArgs, flag
from .errors import UserError, note
from .older_runs import is_older_run, reading_as
from .run_folder import CHECKPOINT, FORMAT_VERSION, load_checkpoint
from .splits import Sample, Splits, complete

_MAY_CHANGE = ("epochs", "data", "encoding")  # the data is compared by its content


def saved_run(args: TrainArgs) -> dict[str, Any] | None:
    """The checkpoint that --resume goes on from."""
    if args.resume and args.out and (args.out / CHECKPOINT).exists():
        return load_checkpoint(args.out, args.example)
    return None


def make_splits(
    args: TrainArgs,
    read: Callable[[], dict[str, list[Sample]]],
    input_of: Callable[[Sample], Hashable],
    identify: Callable[[Sample], Any] = lambda sample: sample,
) -> Splits[Sample]:
    """The splits that `read` finds, and the missing ones cut. With --resume, the saved run's."""
    saved = saved_run(args)
    with reading_as(saved["first_version"] if saved else FORMAT_VERSION):
        # Older runs cut sample by sample.
        splits = complete(read(), args.seed, args.limit, None if is_older_run() else input_of)
    splits = replace(splits, identify=identify)
    return splits.as_before(saved["data"]) if saved and saved["version"] > 1 else splits


def check_resumable(
    folder: Path, saved: dict[str, Any], header: dict[str, Any], splits: Splits[Any]
) -> None:
    for name, value in saved["args"].items():
        if name not in _MAY_CHANGE and header["args"].get(name) != value:
            raise UserError(
                f"The run in {folder} has {flag(name)} {value}, not {header['args'].get(name)}. "
                "Leave the flag out, or start a new run."
            )
    if (optimizer := saved.get("optimizer", "AdamW")) != header["optimizer"]:
        raise UserError(
            f"The run in {folder} was trained with {optimizer}, not {header['optimizer']}. Go back "
            "to that optimizer, or start a new run."
        )
    if not _is_same_data(folder, saved, header, splits):
        raise UserError(
            f"The data differs from what the run in {folder} was trained on. Give the same --data, "
            "or start a new run."
        )
    if saved["processes"] != header["processes"]:
        note(f"the run had {saved['processes']} process(es) so far, so its batches change here")
    if (done := len(saved["training"]["history"])) > header["args"]["epochs"]:
        raise UserError(f"The run in {folder} has {done} epochs already. Raise --epochs.")


def _is_same_data(
    folder: Path, saved: dict[str, Any], header: dict[str, Any], splits: Splits[Any]
) -> bool:
    if saved["args"]["data"] is None and header["args"]["data"] is None:
        return True  # built-in data, whose last bits depend on the machine
    if saved["version"] == 1:
        return saved["data"] == splits.fingerprint() or _counts_match(folder, saved, header, splits)
    same = {name: saved["data"][name] == header["data"][name] for name in saved["data"]}
    if same["train"] and same["validation"] and not same["test"]:
        note("the test split has changed since the run began, which doesn't touch the training")
    return same["train"] and same["validation"]


def _counts_match(
    folder: Path, saved: dict[str, Any], header: dict[str, Any], splits: Splits[Any]
) -> bool:
    """Version 1's one hash changes with a test sample, and with a sparse record's last bit."""
    done, metrics = len(saved["training"]["history"]), folder / "metrics.json"
    stopped_at_the_test = done == saved["args"]["epochs"] and not metrics.exists()
    if saved["example"] != "sparse_tuples" and not stopped_at_the_test:
        return False
    counts = json.loads(metrics.read_bytes())["samples"] if metrics.exists() else splits.counts()
    matches = counts == splits.counts() and all(
        header["setup"][k] == v for k, v in saved["setup"].items()
    )
    if matches := matches and saved["training"]["samples"] == done * counts["train"]:
        note("the data's hash differs from this version 1 run's. Its counts match, so it goes on")
    return matches

"""A run's folder: who may write to it, and the checkpoint and history in it."""

import csv
import io
import itertools
import time
import zipfile
from pathlib import Path
from typing import Any

import torch

from .errors import UserError, note
from .files import write_atomically

# 1 has one hash for all of the data, and no wandb id. 2 has no "first_version": see older_runs.py.
FORMAT_VERSION = 3
CHECKPOINT = "checkpoint.pt"
RUN_FILES = (CHECKPOINT, "metrics.json", "history.csv", "curves.png", "batch.png")
_PARTS = {"example": str, "args": dict, "setup": dict, "training": dict, "processes": int}


def check_folder(out: Path | None, resume: bool, overwrite: bool) -> None:
    """Refuse a folder that holds a run, before any time is spent on reading data."""
    if out is None:
        return
    if out.exists() and not out.is_dir():
        raise UserError(f"--out {out} is a file. Name a folder.")
    present = [name for name in RUN_FILES if (out / name).exists()]
    if present and not (resume or overwrite):
        raise UserError(
            f"{out} holds a run already. Add --resume to go on with it or --overwrite to replace "
            "it, or choose another --out."
        )
    if resume and present and CHECKPOINT not in present:
        raise UserError(
            f"{out} holds {present[0]}, but no {CHECKPOINT} to resume from. Choose another --out, "
            "or use --overwrite to start anew."
        )


def create_folder(out: Path | None, example: str) -> Path:
    if out is not None:
        out.mkdir(parents=True, exist_ok=True)
        return out
    stem = f"{example}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = Path("runs", stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return folder


def save_checkpoint(folder: Path, content: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({"version": FORMAT_VERSION, **content}, buffer)
    write_atomically(folder / CHECKPOINT, buffer.getvalue())


def load_checkpoint(folder: Path, example: str) -> dict[str, Any]:
    path = folder / CHECKPOINT
    if not path.is_file():
        raise UserError(
            f"{folder} holds no {CHECKPOINT}. Name the folder that `python -m {example}.fixed` "
            "printed."
        )
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load doesn't check the checksums
            damaged = archive.testzip()
        content: Any = None if damaged else torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception:  # a damaged file can fail in any way
        content = None
    version = content.get("version") if isinstance(content, dict) else None
    if type(version) is int and version > FORMAT_VERSION and "example" in content:
        raise UserError(
            f"{path} has format version {version}, and this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade the project."
        )
    if type(version) is not int or not all(
        isinstance(content.get(k), t) for k, t in _PARTS.items()
    ):
        raise UserError(f"{path} is damaged, or isn't from this project. Restore it, or retrain.")
    if content["example"] != example:
        other = content["example"]
        raise UserError(f"{folder} is a run of {other}. Use that example's commands.")
    content["args"].pop("plain", None)  # a flag in older runs, which changed no result
    return {"first_version": version} | content


def load_trained(folder: Path, example: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """What `predict` needs: how the model was set up, and the best epoch's weights."""
    content = load_checkpoint(folder, example)
    if not content["training"]["history"]:
        raise UserError(f"The run in {folder} hasn't finished an epoch. Go on with it: --resume.")
    setup = content["setup"] | {"first_version": content["first_version"]}
    return setup, content["training"]["best_weights"]


def write_history(folder: Path, history: list[dict[str, float]]) -> None:
    if not history:
        return
    text = io.StringIO()
    writer = csv.DictWriter(text, list(history[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(history)
    write_report(folder / "history.csv", text.getvalue().encode())


def write_report(path: Path, content: bytes) -> None:
    """For a file that is only looked at, and that Excel or a viewer may hold open."""
    try:
        write_atomically(path, content)
    except UserError as error:
        note(f"{error} The run goes on without it.")

"""The flags that every `fixed` and `predict` command has."""

import dataclasses
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import tyro

from .errors import UserError
from .run_folder import CHECKPOINT, load_checkpoint

Args = TypeVar("Args")
Train = TypeVar("Train", bound="TrainArgs")
Predict = TypeVar("Predict", bound="PredictArgs")


@dataclass
class TrainArgs:
    example: ClassVar[str]

    data: str | None = None
    """A file, or a folder with train, validation and test. Default: built-in synthetic data."""
    out: Path | None = None
    """The run folder. Default: a new one under runs/."""
    epochs: int | None = None
    """Passes over the training data. Default: few on built-in data, more with --data."""
    batch_size: int | None = None
    """Samples per batch. Default: 32."""
    budget: int | None = None
    """Padded positions per batch, instead of --batch-size."""
    lr: float = 2e-3
    """Learning rate."""
    seed: int = 0
    """Decides the weights, the batches and any split that is missing."""
    device: str = "auto"
    """cpu, cuda, cuda:1, mps and so on. auto takes an accelerator if there is one."""
    amp: bool = field(default=False, kw_only=True)
    """Train in mixed precision, with bfloat16. It is meant for a GPU."""
    num_workers: int = 0
    """DataLoader worker processes."""
    no_bucket: bool = False
    """Batch at random instead of by size."""
    collatekit: bool = field(default=False, kw_only=True)
    """Collate with collatekit instead of collate.py. The losses are the same."""
    limit: int | None = None
    """Train on this many samples, taken at random."""
    resume: bool = False
    """Go on from the checkpoint in --out, with the flags saved in it."""
    overwrite: bool = False
    """Replace the run in --out."""
    wandb: bool = False
    """Log to Weights & Biases."""

    def __post_init__(self) -> None:
        require_at_least(self, epochs=1, batch_size=1, budget=1, limit=1, num_workers=0)
        if not 0 < self.lr < math.inf:
            raise UserError(f"--lr must be a positive number, not {self.lr}.")
        if self.data == "":
            raise UserError("--data is empty. Name a file or a folder, or leave the flag out.")
        for first, second in [
            ("batch_size", "budget"),
            ("no_bucket", "budget"),
            ("resume", "overwrite"),
        ]:
            if getattr(self, first) and getattr(self, second):
                raise UserError(f"{flag(first)} and {flag(second)} exclude each other. Drop one.")
        if self.resume and self.out is None:
            raise UserError("--resume needs --out, the folder of the run to go on with.")
        if self.budget is None and self.batch_size is None:
            self.batch_size = 32

    @property
    def pin_memory(self) -> bool:
        """Whether the loaders should pin their batches, which speeds up the copy to CUDA."""
        return self.device.startswith("cuda") or (
            self.device == "auto" and torch.cuda.is_available()
        )

    def saved(self) -> dict[str, Any]:
        """The flags that describe the run itself, rather than this start of it."""
        flags = dataclasses.asdict(self)
        for name in ("out", "device", "num_workers", "collatekit", "resume", "overwrite", "wandb"):
            del flags[name]
        if self.data and Path(self.data).exists():
            flags["data"] = str(Path(self.data).resolve())
        return flags


@dataclass(kw_only=True)
class PredictArgs:
    run: Path
    """The folder of a trained run."""
    inputs: tyro.conf.Positional[tuple[str, ...]] = ()
    batch_size: int = 32
    """Samples per batch. The predictions don't depend on it."""

    def __post_init__(self) -> None:
        require_at_least(self, batch_size=1)

    def check_inputs(self) -> None:
        if not self.inputs:
            raise UserError("There is nothing to predict. Give one or more inputs after the flags.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_at_least(args: object, **minimums: int) -> None:
    for name, minimum in minimums.items():
        value = getattr(args, name)
        if value is not None and value < minimum:
            raise UserError(f"{flag(name)} must be at least {minimum}, not {value}.")


def parse(cls: type[Args], argv: Sequence[str] | None, default: Any = tyro.MISSING_NONPROP) -> Args:
    return tyro.cli(cls, args=argv, default=default, config=(tyro.conf.FlagCreatePairsOff,))


def parse_training(cls: type[Train], argv: Sequence[str] | None) -> Train:
    """With --resume, the flags that aren't given are the saved run's."""
    args = parse(cls, argv)
    if not (args.resume and args.out):
        return args
    if not (args.out / CHECKPOINT).exists():
        if args.data is None:
            raise UserError(
                f"{args.out} holds no {CHECKPOINT}, so there are no saved flags to resume with. "
                "Give the run's whole command again, without --resume."
            )
        return args
    saved = load_checkpoint(args.out, cls.example)["args"]
    # As a default, a switch that is on would turn into its opposite, as --no-no-bucket.
    switches: dict[str, Any] = {name: True for name, value in saved.items() if value is True}
    args = parse(cls, argv, default=cls(**{k: v for k, v in saved.items() if k not in switches}))
    return dataclasses.replace(args, **switches)


def parse_prediction(cls: type[Predict], argv: Sequence[str] | None) -> Predict:
    """Whatever follows `--` is an input, even if it looks like a flag."""
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words else len(words)
    args = parse(cls, words[:end])
    args.inputs += tuple(words[end + 1 :])
    args.check_inputs()
    return args


def choose_device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.ones(1, device=name).item()
    except Exception as error:  # each backend has its own way to say that it isn't there
        reason = str(error).splitlines()[0][:200]
        raise UserError(f"--device {name} can't be used: {reason} Try --device cpu.") from None
    return torch.device(name)

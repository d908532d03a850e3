"""The training loop. It knows nothing of files, plots or wandb."""

import copy
import math
import os
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from tqdm import tqdm

from collatekit import Packed, Padded, to_device

from . import ranks
from .errors import UserError

Metrics = dict[str, float]
View = dict[str, Padded | Packed | list[Tensor]]

WARMUP_STEPS = 100
WEIGHT_DECAY = 0.1


@dataclass
class Task:
    """What an example hands to the loop."""

    model: nn.Module
    train: DataLoader[Any]
    validation: DataLoader[Any]
    # The loss summed over a batch's real targets, and their number.
    loss: Callable[[Any, Any], tuple[Tensor, int]]
    # The first metric picks the best epoch, and higher is better.
    evaluate: Callable[[Any, DataLoader[Any]], Metrics]
    # A batch's variable-size fields, for the share of padding and for batch.png.
    view: Callable[[Any], View]
    # What `loss` is called on, if not the whole batch. The pieces' gradients are added up.
    pieces: Callable[[Any], list[Any]] = lambda batch: [batch]


class _WithLoss(nn.Module):
    """DistributedDataParallel wraps this, so that a task's `loss` gets the bare model."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.model, self.loss = task.model, task.loss

    def forward(self, piece: Any) -> tuple[Tensor, int]:
        return self.loss(self.model, piece)


@dataclass
class Progress:
    history: list[dict[str, float]] = field(default_factory=list)  # a row per finished epoch
    best_epoch: int = 0
    best_score: float = -math.inf
    best_weights: dict[str, Tensor] = field(default_factory=dict)
    steps: int = 0
    samples: int = 0
    seconds: float = 0.0
    real_positions: int = 0
    all_positions: int = 0


class Training:
    """A model in training. `state_dict()` between epochs is all that resuming needs."""

    def __init__(self, task: Task, lr: float, seed: int, device: torch.device) -> None:
        self.task, self.lr, self.seed, self.device = task, lr, seed, device
        if device.type != "cpu":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
        # Evaluating a running average of the weights does what a decaying learning rate does,
        # without knowing the last epoch. So a finished run can be resumed for more epochs.
        self.average = copy.deepcopy(task.model).to(device).eval().requires_grad_(False)
        self.model = task.model.to(device)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(),
            lr,
            weight_decay=WEIGHT_DECAY,
            fused=device.type in ("cpu", "cuda"),
        )
        self.progress = Progress()
        self._loss: Any = _WithLoss(task)
        if ranks.count() > 1:  # BatchNorm's statistics stay per rank until the epoch ends
            self._loss = DistributedDataParallel(self._loss, broadcast_buffers=False)

    def run_epoch(self, label: str, on_step: Callable[[int, float], None] | None = None) -> None:
        progress, loader = self.progress, self.task.train
        epoch = len(progress.history)
        # An epoch depends on the seed, its number and the rank, not on what ran before it.
        seed_torch(self.seed, epoch, ranks.rank())
        sampler: Any = loader.batch_sampler
        sampler.set_epoch(epoch)

        self.model.train()
        total, terms, started = 0.0, 0, time.perf_counter()
        counts = Counter[str]()
        quiet = ranks.rank() > 0
        with tqdm(
            total=len(loader), desc=label, unit="batch", mininterval=0.5, disable=quiet
        ) as bar:
            for batch in loader:
                counts.update(_count(self.task.view(batch)))
                loss, count = self._step(to_device(batch, self.device, non_blocking=True))
                total, terms = total + loss, terms + count
                if on_step:
                    on_step(progress.steps, loss / count)
                bar.set_postfix(loss=f"{total / terms:.4f}", refresh=False)
                bar.update()
            progress.seconds += time.perf_counter() - started
            counts = sum(ranks.gather(counts), Counter())
            progress.samples += counts["samples"]
            progress.real_positions += counts["real"]
            progress.all_positions += counts["all"]
            ranks.copy_from_first([*self.model.buffers(), *self.average.buffers()])
            metrics = self.evaluate(self.task.validation)
            name, score = next(iter(metrics.items()))
            bar.set_postfix({"loss": f"{total / terms:.4f}", f"val {name}": f"{score:.3f}"})

        row = {f"validation_{name}": value for name, value in metrics.items()}
        progress.history.append({"epoch": epoch + 1, "train_loss": total / terms, **row})
        if score >= progress.best_score:  # of equals, the one trained longer
            progress.best_epoch, progress.best_score = epoch + 1, score
            progress.best_weights = {
                k: v.cpu().clone() for k, v in self.average.state_dict().items()
            }

    def _step(self, batch: Any) -> tuple[float, int]:
        self.optimizer.zero_grad()
        total, terms = 0.0, 0
        pieces = self.task.pieces(batch)
        for left, piece in zip(reversed(range(len(pieces))), pieces, strict=True):
            # Ranks hold different numbers of pieces, so they exchange gradients on the last only.
            with self._loss.no_sync() if left and ranks.count() > 1 else nullcontext():
                loss, count = self._loss(piece)
                loss.backward()
            total, terms = total + loss.item(), terms + count
        total, all_terms = ranks.add_up([total, terms], self.device)
        terms = int(all_terms)
        if terms == 0:
            raise UserError("A batch holds no targets, so it has no loss. Check the labels.")
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                # The mean over all ranks' real targets. DDP has divided by the ranks already.
                parameter.grad /= terms / ranks.count()
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), max_norm=1.0)
        self._require_finite("loss", total)
        self._require_finite("gradient of the loss", norm.item())

        self.progress.steps += 1
        self.optimizer.param_groups[0]["lr"] = self.lr * min(1, self.progress.steps / WARMUP_STEPS)
        self.optimizer.step()
        share = 9 / (self.progress.steps + 8)  # an average over roughly the last tenth of the steps
        for average, current in zip(_tensors(self.average), _tensors(self.model), strict=True):
            if average.is_floating_point():
                average.lerp_(current.detach(), share)
        return total, terms

    def evaluate(self, loader: DataLoader[Any], best: bool = False) -> Metrics:
        with torch.no_grad():
            metrics = self.task.evaluate(self.best_model() if best else self.average, loader)
        for name, value in metrics.items():
            self._require_finite(name, value)
        return metrics

    def best_model(self) -> nn.Module:
        model = copy.deepcopy(self.average).to(self.device)  # .to() lays an RNN's weights out anew
        model.load_state_dict(self.progress.best_weights)
        return model

    def state_dict(self) -> dict[str, Any]:
        return vars(self.progress) | {
            "weights": self.model.state_dict(),
            "average_weights": self.average.state_dict(),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        self.model.load_state_dict(state.pop("weights"))
        self.average.load_state_dict(state.pop("average_weights"))
        self.optimizer.load_state_dict(state.pop("optimizer"))
        self.progress = Progress(**state)

    def _require_finite(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            raise UserError(
                f"The {what} is {value} in epoch {len(self.progress.history) + 1}, so the run was "
                "stopped, and the last checkpoint is kept. A value that isn't finite usually "
                f"means that --lr {self.lr:g} is too high, or that the data holds extreme values."
            )


def _count(view: View) -> dict[str, int]:
    padded = [part for part in view.values() if isinstance(part, Padded)]
    return {
        "samples": len(next(iter(view.values()))),
        "real": sum(int(part.sizes.prod(1).sum()) for part in padded),
        "all": sum(len(part) * _padded_area(part) for part in padded),
    }


def _padded_area(batch: Padded) -> int:
    return math.prod(batch.data.shape[1:][dim] for dim in batch.dims)


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]  # BatchNorm's statistics belong to the weights


def seed_torch(seed: int, *stream: int) -> None:
    """Seed torch, from which the examples draw all their randomness in training."""
    torch.manual_seed(random.Random(repr((seed, *stream))).getrandbits(63))

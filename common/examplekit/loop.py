"""What a training loop needs around its forward and backward pass. It knows nothing of files.

for _ in training.epochs():
    for batch in training.batches(loader):
        with training.autocast():
            total, count = loss(model, batch)
        total.backward()
        training.step(total, count)
    training.end_epoch(evaluate(training.average, validation))
"""

import copy
import math
import os
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm import tqdm

from collatekit import Packed, Padded, to_device

from . import ranks
from .errors import UserError

Metrics = dict[str, float]
View = dict[str, Padded | Packed | list[Tensor]]  # the variable-size fields of a batch, by name

WARMUP_STEPS = 100
LOWER_IS_BETTER = re.compile(r"(?i)(^|[\W_])(loss|error|mae|r?mse|perplexity|ppl|[wc]er)($|[\W_])")
STEPS_PER_LOG = 20  # on an accelerator, where reading a loss waits for all the work before it


class Parts(list[Any]):
    """A batch that runs part by part, and whose gradients are added up for one update.

    `Training.batches` yields each part as a batch, and `Training.step` updates after the last.
    """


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

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        epochs: int,
        seed: int,
        device: torch.device,
        label: str = "epoch",
        amp: bool = False,
    ) -> None:
        self.last_epoch, self.seed, self.device = epochs, seed, device
        self.label, self.amp = label, amp
        self.steps_per_log = 1 if device.type == "cpu" else STEPS_PER_LOG
        if device.type != "cpu":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True, warn_only=True)
        # Evaluating a running average of the weights does what a decaying learning rate does,
        # without knowing the last epoch. So a finished run can be resumed for more epochs.
        self.average: Any = copy.deepcopy(model).to(device).eval().requires_grad_(False)
        self.model: Any = model.to(device)
        ranks.copy_from_first([*_tensors(self.model), *_tensors(self.average)])
        self.optimizer = optimizer
        self._full_rates = [group["lr"] for group in optimizer.param_groups]  # after the warm-up
        self.progress = Progress()
        self._weight = 1.0  # of the current batch
        self._parts_left = 0  # of the current batch, after the part that is running
        self._sums: list[Tensor] = []  # the loss and the count of each part that has run
        # `Run` logs and saves through these.
        self.after_step: Callable[[int, float], None] = lambda step, loss: None
        self.after_epoch: Callable[[], None] = lambda: None

    def epochs(self) -> Iterator[int]:
        """The epochs that are left, counted from 0."""
        for epoch in range(len(self.progress.history), self.last_epoch):
            # An epoch depends on the seed, its number and the rank, not on what ran before it.
            seed_torch(self.seed, epoch, ranks.rank())
            self.model.train()
            self._total, self._terms = 0.0, 0
            self._counts: dict[str, Any] = {"samples": 0, "real": 0, "all": 0}
            self._unlogged: list[tuple[int, Tensor]] = []
            with ExitStack() as self._open_bar:
                yield epoch

    def batches(self, loader: DataLoader[Any]) -> Iterator[Any]:
        """This epoch's batches, on the device. The gradients are cleared before each."""
        epoch, started = len(self.progress.history), time.perf_counter()
        if not len(loader):
            raise UserError("The loader gives no batch. With drop_last, lower --batch-size.")
        sampler: Any = loader.batch_sampler
        weights = [1.0] * len(loader)
        if hasattr(sampler, "set_epoch"):  # so its batches are known ahead
            sampler.set_epoch(epoch)
            weights = _step_weights([len(indices) for indices in sampler])
        set_epoch(loader, epoch)  # a pass over a sampler uses its epoch up
        self._bar = tqdm(
            total=len(loader),
            desc=f"{self.label} {epoch + 1}/{self.last_epoch}",
            unit="batch",
            mininterval=0.5,
            disable=ranks.rank() > 0,
        )
        self._open_bar.enter_context(self._bar)  # it stays, to show the validation score
        for batch, weight in zip(loader, weights, strict=True):
            self._weight = weight
            self.optimizer.zero_grad()
            self._sums.clear()
            parts = batch if isinstance(batch, Parts) else [batch]
            for done, part in enumerate(parts, 1):
                self._parts_left = len(parts) - done
                # On CUDA only: Apple's GPUs may read the batch after it has been freed.
                yield to_device(part, self.device, non_blocking=self.device.type == "cuda")
            self._bar.update()
        self._log()
        self.progress.seconds += time.perf_counter() - started
        ranks.copy_from_first([*self.model.buffers(), *self.average.buffers()])  # BatchNorm's

    @contextmanager
    def autocast(self) -> Iterator[None]:
        """For the forward pass, in bfloat16. On CUDA, autocast runs cuDNN's LSTM in float16."""
        # Under autocast, oneDNN's LSTM fails on a CPU that has no bfloat16 instructions.
        has_lstm = self.amp and any(isinstance(layer, nn.LSTM) for layer in self.model.modules())
        with (
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
            if has_lstm
            else nullcontext(),
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.amp),
        ):
            yield

    def count_padding(self, view: View) -> None:
        """Count a batch's samples and padding, for the closing table."""
        self._counts["samples"] += len(next(iter(view.values())))
        for part in view.values():
            if isinstance(part, Padded):
                self._counts["real"] += part.sizes.prod(1).sum()  # read when the epoch ends
                self._counts["all"] += len(part) * _padded_area(part)

    def step(self, total: Tensor | float, count: int) -> None:
        """Update the weights, after `backward()` on a loss `total` summed over `count` targets."""
        own = torch.as_tensor(total, dtype=torch.float32, device=self.device).detach()
        self._sums.append(torch.stack([own, torch.full_like(own, count)]))
        if self._parts_left:
            return
        loss, terms = ranks.add_up(torch.stack(self._sums).sum(0))
        self._sums.clear()
        ranks.add_up_gradients(self.model)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        for gradient in gradients:
            gradient /= terms  # the mean over the real targets of all ranks
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), max_norm=1.0)
        for gradient in gradients:
            gradient *= self._weight  # after clipping, which would undo it
        self.progress.steps += 1
        self._unlogged.append((self.progress.steps, torch.stack([loss, terms, norm])))
        if len(self._unlogged) >= self.steps_per_log:
            self._log()

        self._warm_up()
        self.optimizer.step()
        share = 9 / (self.progress.steps + 8)  # an average over roughly the last tenth of the steps
        for average, current in zip(_tensors(self.average), _tensors(self.model), strict=True):
            if average.is_floating_point():
                average.lerp_(current.detach(), share)

    def _warm_up(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._full_rates, strict=True):
            if "initial_lr" in group:  # which every scheduler of torch's adds
                raise UserError(
                    "training.step sets the learning rate, so your scheduler would have no effect. "
                    "Drop the scheduler, or call optimizer.step() in a loop of your own."
                )
            group["lr"] = rate * min(1, self.progress.steps / WARMUP_STEPS)

    def _log(self) -> None:
        """Read, check and report the losses of the steps since the last time."""
        for step, values in self._unlogged:
            total, terms, norm = values.tolist()
            if terms == 0:
                raise UserError("A batch holds no targets, so it has no loss. Check the labels.")
            self.require_finite({"loss": total, "gradient of the loss": norm})
            self._total, self._terms = self._total + total, self._terms + int(terms)
            self._bar.set_postfix(loss=f"{self._total / self._terms:.4f}", refresh=False)
            self.after_step(step, total / terms)
        self._unlogged.clear()

    def end_epoch(self, validation: Metrics) -> None:
        """The first of the `validation` scores picks the best epoch, and higher is better."""
        self._log()  # if the loop over the batches was left early
        self.require_finite(validation)
        progress, loss = self.progress, self._total / self._terms
        name, score = next(iter(validation.items()))
        if score > 0 and LOWER_IS_BETTER.search(name):
            raise UserError(
                f'The first score picks the best epoch, and higher is better, but "{name}" sounds '
                f'like the opposite. Pass {{"negative_{name}": -value}}, or put another first.'
            )
        self._bar.set_postfix({"loss": f"{loss:.4f}", f"val {name}": f"{score:.3f}"})
        self._open_bar.close()

        own = Counter({name: int(count) for name, count in self._counts.items()})
        counts = sum(ranks.gather(own), Counter())
        progress.samples += counts["samples"]
        progress.real_positions += counts["real"]
        progress.all_positions += counts["all"]
        epoch = len(progress.history) + 1
        row = {f"validation_{name}": value for name, value in validation.items()}
        progress.history.append({"epoch": epoch, "train_loss": loss, **row})
        if score >= progress.best_score:  # of equals, the one trained longer
            progress.best_epoch, progress.best_score = epoch, score
            progress.best_weights = {
                k: v.cpu().clone() for k, v in self.average.state_dict().items()
            }
        self.after_epoch()

    def best_model(self) -> Any:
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

    def require_finite(self, values: Metrics) -> None:
        for what, value in values.items():
            if not math.isfinite(value):
                epoch = min(len(self.progress.history) + 1, self.last_epoch)
                raise UserError(
                    f"The {what} is {value} in epoch {epoch}, so the run was stopped, and the last "
                    "checkpoint is kept. A value that isn't finite usually means that "
                    f"--lr {max(self._full_rates):g} is too high, or that the data holds extreme "
                    "values."
                )


def set_epoch(loader: DataLoader[Any], epoch: int) -> None:
    samplers: list[Any] = [loader.batch_sampler, loader.sampler]
    for sampler in samplers:
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def _step_weights(batch_sizes: list[int]) -> list[float]:
    """Each step's samples on all ranks, over the average step's.

    With --budget, small samples come in large batches, and a mean alone would make them count less.
    """
    samples = [sum(step) for step in zip(*ranks.gather(batch_sizes), strict=True)]
    total = sum(samples)
    return [count * len(samples) / total for count in samples]


def _padded_area(batch: Padded) -> int:
    return math.prod(batch.data.shape[1:][dim] for dim in batch.dims)


def _tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]  # BatchNorm's statistics belong to the weights


def seed_torch(seed: int, *stream: int) -> None:
    """Seed torch, from which the examples draw all their randomness in training."""
    torch.manual_seed(random.Random(repr((seed, *stream))).getrandbits(63))

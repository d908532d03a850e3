"""A whole run around the loop: resuming, checkpoints, plots, wandb and the closing table."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

from . import plots, ranks, run_folder
from .args import TrainArgs, choose_device, flag
from .batching import ordinary_batch
from .errors import UserError, note
from .files import write_atomically
from .loop import Metrics, Task, Training, View, seed_torch
from .splits import Splits
from .tracking import Tracker

_MAY_CHANGE_ON_RESUME = ("epochs", "data", "plain")  # the data is compared by its fingerprint


class Run:
    """Make one before reading data or building the model: it checks the flags, and seeds torch."""

    def __init__(self, args: TrainArgs, default_epochs: int) -> None:
        run_folder.check_folder(args.out, args.resume, args.overwrite)
        self.args = args
        self.epochs = args.epochs or default_epochs
        self.device = ranks.join(choose_device(args.device))
        self.writes = ranks.rank() == 0
        self.pin_memory = self.device.type == "cuda"
        self._picture: View | None = None
        seed_torch(args.seed)

    def start(self, model: nn.Module, splits: Splits[Any], setup: dict[str, Any]) -> Training:
        """Start or resume a training that is saved after each epoch. `setup` is for `predict`."""
        args = self.args
        self.counts = splits.counts()
        self.training = training = Training(model, self.epochs, args.lr, args.seed, self.device)
        flags = args.saved() | {"epochs": self.epochs}
        header = {
            "example": args.example,
            "args": flags,
            "data": splits.fingerprint(),
            "setup": setup,
            "processes": ranks.count(),
        }
        self._open_folder(header)
        folder = self.folder
        counts = ", ".join(f"{count:,} {split}" for split, count in self.counts.items())
        devices = (
            f"{self.device.type} in {ranks.count()} processes" if ranks.count() > 1 else self.device
        )
        print(f"samples: {counts}\ntraining on {devices}, into {folder}", flush=True)

        def save() -> None:
            if self.writes:
                run_folder.save_checkpoint(folder, header | {"training": training.state_dict()})
                (folder / "metrics.json").unlink(missing_ok=True)  # it would describe fewer epochs
                run_folder.write_history(folder, training.progress.history)

        def save_and_log() -> None:
            save()
            self.tracker.log(training.progress.history[-1], training.progress.steps)

        save()
        self.tracker = Tracker(args.wandb and self.writes, args.example, folder, flags)
        training.after_step, training.after_epoch = self.tracker.log_loss, save_and_log
        return training

    def start_aside(self, label: str, model: nn.Module) -> Training:
        """A second training with the same settings, such as a baseline's. It isn't saved."""
        return Training(model, self.epochs, self.args.lr, self.args.seed, self.device, label)

    def best_model(self) -> Any:
        return self.training.best_model()

    def show_batch(self, view: View) -> None:
        """What `finish` draws as batch.png."""
        self._picture = view

    def finish(self, scores: dict[str, Metrics], baseline: str, **extra: Any) -> None:
        """Save and print the rows of `scores`. `baseline` says what the row "baseline" is."""
        ranks.leave()
        for row in scores.values():
            self.training.require_finite(row)
        if not self.writes:
            return
        progress, folder = self.training.progress, self.folder
        speed = progress.samples / progress.seconds
        padding = (
            1 - progress.real_positions / progress.all_positions if progress.all_positions else 0.0
        )
        summary = {"samples": self.counts, "samples_per_second": speed, "padding_fraction": padding}
        summary |= {"best_epoch": progress.best_epoch, **extra}

        plots.plot_curves(progress.history, progress.best_epoch, folder / "curves.png")
        if self._picture is not None:
            plots.plot_batch(self._picture, folder / "batch.png")
        content = {"version": run_folder.FORMAT_VERSION, **scores, **summary}
        write_atomically(folder / "metrics.json", json.dumps(content, indent=2).encode() + b"\n")
        self.tracker.finish(scores, summary, progress.steps)

        labels = {"baseline": f"baseline: {baseline}"}
        rows = {labels.get(row, row.replace("_", " ")): named for row, named in scores.items()}
        width = max(map(len, [*rows, "samples per second"]))
        print("\n" + " " * width + "".join(f"{name:>10}" for name in scores["test"]))
        for label, metrics in rows.items():
            print(f"{label:{width}}" + "".join(f" {value:9.3f}" for value in metrics.values()))
        print(f"{'samples per second':{width}} {speed:9,.0f}")
        print(f"{'share of padding':{width}} {padding:9.1%}")
        print(f"\nEpoch {progress.best_epoch} was the best on validation. Saved in {folder}")

    def train(self, task: Task, splits: Splits[Any], setup: dict[str, Any]) -> None:
        """`start` and the whole loop, for a program that has none of its own."""
        self._task = task
        _fit(self.start(task.model, splits, setup), task)
        self.show_batch(task.view(ordinary_batch(task.train)))

    def train_aside(self, label: str, task: Task, test: DataLoader[Any]) -> Metrics:
        training = self.start_aside(label, task.model)
        _fit(training, task)
        with torch.no_grad():
            return task.evaluate(training.best_model(), test)

    def test(self, loader: DataLoader[Any]) -> Metrics:
        with torch.no_grad():
            return self._task.evaluate(self.best_model(), loader)

    def _open_folder(self, header: dict[str, Any]) -> None:
        """Make the run's folder or resume from it, and see that all ranks start out alike."""
        args = self.args
        # Every rank has checked the folder by now, and reads its checkpoint before any is written.
        if len(set(ranks.gather(header["data"]))) > 1:
            raise UserError(
                "The processes read different data. Give every machine the same --data."
            )
        made = (
            run_folder.create_folder(args.out, args.example, args.overwrite)
            if self.writes
            else Path()
        )
        self.folder = ranks.gather(made)[0]
        if args.resume:
            self._restore(header)
        if len(set(ranks.gather(self.training.progress.steps))) > 1:
            raise UserError(
                f"The machines found different checkpoints. Let them all share {self.folder}."
            )

    def _restore(self, header: dict[str, Any]) -> None:
        if not (self.folder / run_folder.CHECKPOINT).exists():
            note(f"{self.folder} holds no checkpoint yet, so the run starts from the beginning")
            return
        saved = run_folder.load_checkpoint(self.folder, self.args.example)
        for name, value in saved["args"].items():
            if name not in _MAY_CHANGE_ON_RESUME and header["args"][name] != value:
                raise UserError(
                    f"The run in {self.folder} has {flag(name)} {value}, not "
                    f"{header['args'][name]}. Leave the flag out, or start a new run."
                )
        if saved["data"] != header["data"]:
            raise UserError(
                f"The data differs from what the run in {self.folder} was trained on. Give the "
                "same --data, or start a new run."
            )
        if saved["processes"] != header["processes"]:
            note(f"the run had {saved['processes']} process(es) so far, so its batches change here")
        done = len(saved["training"]["history"])
        if done > self.epochs:
            raise UserError(f"The run in {self.folder} has {done} epochs already. Raise --epochs.")
        self.training.load_state_dict(saved["training"])
        print(f"resuming after epoch {done}")


def _fit(training: Training, task: Task) -> None:
    for _ in training.epochs():
        for batch in training.batches(task.train):
            total, count = 0.0, 0
            for piece in task.pieces(batch):
                loss, targets = task.loss(task.model, piece)
                loss.backward()
                total, count = total + loss.item(), count + targets
            training.step(total, count)
            training.count_padding(task.view(batch))
        with torch.no_grad():
            training.end_epoch(task.evaluate(training.average, task.validation))

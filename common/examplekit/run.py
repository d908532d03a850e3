"""A whole run around the loop: resuming, checkpoints, plots, wandb and the closing table."""

import json
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import AdamW, Optimizer

from . import plots, ranks, run_folder
from .args import TrainArgs, choose_device
from .errors import UserError, note
from .files import lock, write_atomically
from .loop import Metrics, Training, View, seed_torch
from .resuming import check_resumable, saved_run
from .splits import Splits
from .tracking import Tracker


class Run:
    """Make one before reading data or building the model: it checks the flags, and seeds torch."""

    def __init__(self, args: TrainArgs, default_epochs: int) -> None:
        run_folder.check_folder(args.out, args.resume, args.overwrite)
        self.args = args
        self.epochs = args.epochs or default_epochs
        self.device = ranks.join(choose_device(args.device))
        self.writes = ranks.rank() == 0
        self._picture: View | None = None
        self._unlock: Callable[[], None] = lambda: None
        seed_torch(args.seed)

    def start(
        self,
        model: nn.Module,
        splits: Splits[Any],
        setup: dict[str, Any],
        optimizer: Optimizer | None = None,
    ) -> Training:
        """Start or resume a training that is saved after each epoch.

        `setup` is saved with it, and tells `predict` how to build the model. The default
        `optimizer` is AdamW.
        """
        args = self.args
        optimizer = optimizer or AdamW(model.parameters(), args.lr, weight_decay=0.1, fused=True)
        self.counts = splits.counts()
        self.training = training = self.start_aside("epoch", model, optimizer)
        header: dict[str, Any] = {
            "example": args.example,
            "first_version": run_folder.FORMAT_VERSION,
            "args": args.saved() | {"epochs": self.epochs},
            "data": splits.digests(),
            "setup": setup,
            "optimizer": type(optimizer).__name__,
            "processes": ranks.count(),
            "wandb": uuid.uuid4().hex[:12],
        }
        try:
            self._open_folder(header, splits)
        except BaseException:
            self._unlock()
            raise
        counts = ", ".join(f"{count:,} {split}" for split, count in self.counts.items())
        devices = (
            f"{self.device.type} in {ranks.count()} processes" if ranks.count() > 1 else self.device
        )
        print(f"samples: {counts}\ntraining on {devices}, into {self.folder}", flush=True)

        def save_and_log() -> None:
            # These would describe fewer epochs, or the run that is replaced.
            self._save(header, outdated=["metrics.json", "curves.png", "batch.png"])
            self.tracker.log(training.progress.history[-1], training.progress.steps)

        logs = args.wandb and self.writes
        self.tracker = Tracker(logs, args.example, self.folder, header["args"], header["wandb"])
        training.after_step, training.after_epoch = self.tracker.log_loss, save_and_log
        return training

    def start_aside(self, label: str, model: nn.Module, optimizer: Optimizer) -> Training:
        """A training with the run's settings that isn't saved, such as a baseline's."""
        args = self.args
        return Training(model, optimizer, self.epochs, args.seed, self.device, label, args.amp)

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
        self._unlock()
        self.tracker.finish(scores, summary)

        labels = {"baseline": f"baseline: {baseline}"}
        rows = {labels.get(row, row.replace("_", " ")): named for row, named in scores.items()}
        width = max(map(len, [*rows, "samples per second"]))
        print("\n" + " " * width + "".join(f"{name:>10}" for name in scores["test"]))
        for label, metrics in rows.items():
            print(f"{label:{width}}" + "".join(f" {value:9.3f}" for value in metrics.values()))
        print(f"{'samples per second':{width}} {speed:9,.0f}")
        print(f"{'share of padding':{width}} {padding:9.1%}")
        print(f"\nEpoch {progress.best_epoch} was the best on validation. Saved in {folder}")

    def _open_folder(self, header: dict[str, Any], splits: Splits[Any]) -> None:
        """Make the run's folder or resume from it, and see that all ranks start out alike."""
        args = self.args
        # Every rank has checked the folder by now, and reads its checkpoint before any is written.
        if len(set(ranks.gather(str(header["data"]) if args.data else ""))) > 1:
            raise UserError(
                "The processes read different data. Give every machine the same --data."
            )
        made = run_folder.create_folder(args.out, args.example) if self.writes else Path()
        self.folder = ranks.gather(made)[0]
        if self.writes:
            if not (release := lock(self.folder / ".lock")):
                raise UserError(f"Another run is writing to {self.folder}. Choose another --out.")
            self._unlock = release
            run_folder.check_folder(args.out, args.resume, args.overwrite)  # one may have ended
        if saved := saved_run(args):
            check_resumable(self.folder, saved, header, splits)
            try:
                self.training.load_state_dict(saved["training"])
            except RuntimeError:
                raise UserError(
                    f"The data differs: the model in {self.folder} doesn't fit it."
                ) from None
            header["first_version"] = saved["first_version"]
            header["wandb"] = saved.get("wandb", header["wandb"])
            print(f"resuming after epoch {len(self.training.progress.history)}")
        elif args.resume:
            note(f"{self.folder} holds no checkpoint yet, so the run starts from the beginning")
        if len(set(ranks.gather(self.training.progress.steps))) > 1:
            raise UserError(
                f"The machines found different checkpoints. Let them all share {self.folder}."
            )
        if not args.overwrite:  # or the old run would be gone before the new one has an epoch
            self._save(header, outdated=())

    def _save(self, header: dict[str, Any], outdated: Sequence[str]) -> None:
        if self.writes:
            state = self.training.state_dict()
            try:
                run_folder.save_checkpoint(self.folder, header | {"training": state})
            except UserError:
                self._unlock()
                raise
            for name in outdated:
                (self.folder / name).unlink(missing_ok=True)
            run_folder.write_history(self.folder, self.training.progress.history)

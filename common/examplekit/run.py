"""A whole run around the loop: resuming, checkpoints, plots, wandb and the closing table."""

import json
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from . import plots, ranks, run_folder
from .args import TrainArgs, choose_device, flag
from .errors import UserError, note
from .files import write_atomically
from .loop import Metrics, Task, Training, seed_torch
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
        seed_torch(args.seed)

    def train(self, task: Task, splits: Splits[Any], setup: dict[str, Any]) -> None:
        """Train, with a checkpoint after each epoch. `setup` is what `predict` needs to know."""
        args = self.args
        self.counts = splits.counts()
        self.training = training = Training(task, args.lr, args.seed, self.device)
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

        save()
        self.tracker = Tracker(args.wandb and self.writes, args.example, folder, flags)
        for epoch in range(len(training.progress.history), self.epochs):
            training.run_epoch(f"epoch {epoch + 1}/{self.epochs}", self.tracker.log_loss)
            save()
            self.tracker.log(training.progress.history[-1], training.progress.steps)

    def train_aside(self, label: str, task: Task, test: DataLoader[Any]) -> Metrics:
        """Train a second model in the same way, such as a baseline, and keep only its score."""
        training = Training(task, self.args.lr, self.args.seed, self.device)
        for epoch in range(self.epochs):
            training.run_epoch(f"{label} {epoch + 1}/{self.epochs}")
        return training.evaluate(test, best=True)

    def best_model(self) -> Any:
        return self.training.best_model()

    def test(self, loader: DataLoader[Any]) -> Metrics:
        return self.training.evaluate(loader, best=True)

    def finish(self, scores: dict[str, Metrics], baseline: str, **extra: Any) -> None:
        """Save and print the rows of `scores`. `baseline` says what the row "baseline" is."""
        ranks.leave()
        if not self.writes:
            return
        progress, task, folder = self.training.progress, self.training.task, self.folder
        speed = progress.samples / progress.seconds
        padding = (
            1 - progress.real_positions / progress.all_positions if progress.all_positions else 0.0
        )
        summary = {"samples": self.counts, "samples_per_second": speed, "padding_fraction": padding}
        summary |= {"best_epoch": progress.best_epoch, **extra}

        plots.plot_curves(progress.history, progress.best_epoch, folder / "curves.png")
        plots.plot_batch(task.view(_last_batch(task.train)), folder / "batch.png")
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


def _last_batch(loader: DataLoader[Any]) -> Any:
    """An ordinary training batch: the first one of a run is the largest."""
    sampler: Any = loader.batch_sampler
    sampler.set_epoch(0)
    *_, indices = sampler
    return loader.collate_fn([loader.dataset[index] for index in indices])

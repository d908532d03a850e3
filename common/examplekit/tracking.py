"""Opt-in logging to Weights & Biases. Nothing that goes wrong here stops a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .errors import note

# By default wandb also sends what is printed, the command line, the code and the git remote.
ONLY_WHAT_IS_LOGGED = {
    "console": "off",
    "save_code": False,
    "disable_git": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
}


class Tracker:
    def __init__(
        self,
        enabled: bool,
        example: str,
        folder: Path,
        config: dict[str, Any],
        run_id: str | None = None,
    ) -> None:
        self.folder = folder
        self.run: Any = None
        if enabled:
            with self._failure_is_a_note():
                import wandb  # only on request: importing it is slow, and it may go online

                self.image = wandb.Image
                self.run = wandb.init(
                    project="variable-size-batching",
                    group=example,
                    name=folder.resolve().name,
                    dir=str(folder),
                    config={name: value for name, value in config.items() if name != "data"},
                    settings=ONLY_WHAT_IS_LOGGED,
                    id=run_id,  # saved in the checkpoint, so that --resume goes on in one run
                    resume="allow",
                    allow_val_change=True,  # as of --epochs
                )

    def log(self, values: dict[str, Any], step: int) -> None:
        if self.run is not None:
            with self._failure_is_a_note():
                self.run.log(values, step=step)

    def log_loss(self, step: int, loss: float) -> None:
        self.log({"loss": loss}, step)

    def finish(self, scores: dict[str, dict[str, float]], summary: dict[str, Any]) -> None:
        if self.run is None:
            return
        with self._failure_is_a_note():
            flat = {
                f"{row}_{name}": x for row, named in scores.items() for name, x in named.items()
            }
            curves = self.folder / "curves.png"  # and not batch.png, which shows training samples
            plots = {"curves": self.image(str(curves))} if curves.exists() else {}
            # At wandb's own step. A resumed run is past our last one, and would drop the scores.
            self.run.log(flat | summary | plots, step=None)
            self.run.finish()

    @contextmanager
    def _failure_is_a_note(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            self.run = None
            note(f"wandb failed, and the run goes on without it: {type(error).__name__}: {error}")

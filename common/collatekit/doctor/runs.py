"""Start a script afresh in a process of its own, and fetch what came of it."""

import os
import pickle
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from . import child
from .child import Stopped
from .disk import remove_new_files
from .launching import script_words

LINES_SHOWN = 16  # of the output of a run that fails


class Script:
    """`command` is what follows `--`. What the runs leave behind goes into `folder`."""

    def __init__(self, command: list[str], folder: Path) -> None:
        self._interpreter_options, self._words = script_words(command)
        self.name = " ".join(self._words)
        self._folder, self._runs = folder, 0

    def run(self, job: Any, purpose: str) -> Any:
        """The outcome of `job`: a result, a `Stopped`, or None if the script just ended."""
        self._runs += 1
        print(f"doctor: run {self._runs}, {purpose}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(dir=self._folder) as name:
            folder = Path(name)
            (folder / child.JOB).write_bytes(pickle.dumps(job))
            # The script's own output is shown once. Later runs would only repeat it.
            log = None if self._runs == 1 else folder / "output"
            try:
                exit_code = self._start([name, str(self._folder / "seeds"), *self._words], log)
            finally:
                remove_new_files(folder)  # if the run was killed before it could
            outcome = _outcome_in(folder, exit_code)
            if log and isinstance(outcome, Stopped) and outcome.shows_output:
                outcome.last_output = log.read_text(errors="replace").splitlines()[-LINES_SHOWN:]
            return outcome

    def _start(self, arguments: list[str], log: Path | None) -> int:
        package = Path(__file__).parents[__name__.count(".")]  # the folder may be a copy
        program = (
            f"import sys; sys.path[0] = {str(package)!r}; "
            f"from {child.__name__} import main; main(*sys.argv[1:])"
        )
        with log.open("wb") if log else nullcontext() as output:
            return subprocess.call(
                [sys.executable, *self._interpreter_options, "-c", program, *arguments],
                env={"PYTHONHASHSEED": "0", **os.environ},  # or a set of words changes its order
                stdin=subprocess.DEVNULL if log else None,
                stdout=output,
                stderr=output,
            )


def _outcome_in(folder: Path, exit_code: int) -> Any:
    if (folder / child.OUTCOME).exists():
        return pickle.loads((folder / child.OUTCOME).read_bytes())
    reason = f"its process died with exit code {exit_code}"
    if (folder / child.FETCHING).exists():
        reason += f" while it read sample {(folder / child.FETCHING).read_text()}"
    return Stopped(f"{reason}.", shows_output=True)

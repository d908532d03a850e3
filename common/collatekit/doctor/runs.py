"""Start a script afresh in a process of its own, and fetch what came of it."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from . import child
from .child import Stopped
from .disk import remove_new_files
from .launching import script_words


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
            try:
                exit_code = self._start([name, str(self._folder / "seeds"), *self._words])
            finally:
                remove_new_files(folder)  # if the run was killed before it could
            if (folder / child.OUTCOME).exists():
                return pickle.loads((folder / child.OUTCOME).read_bytes())
            reason = f"its process died with exit code {exit_code}"
            if (folder / child.FETCHING).exists():
                reason += f" while it read sample {(folder / child.FETCHING).read_text()}"
            return Stopped(f"{reason}.")

    def _start(self, arguments: list[str]) -> int:
        package = Path(__file__).parents[__name__.count(".")]  # the folder may be a copy
        program = (
            f"import sys; sys.path[0] = {str(package)!r}; "
            f"from {child.__name__} import main; main(*sys.argv[1:])"
        )
        # The script's own output is shown once. Later runs would only repeat it.
        stream = None if self._runs == 1 else subprocess.DEVNULL
        return subprocess.call(
            [sys.executable, *self._interpreter_options, "-c", program, *arguments],
            env={"PYTHONHASHSEED": "0", **os.environ},  # or a set of words changes its order
            stdin=stream,
            stdout=stream,
            stderr=stream,
        )

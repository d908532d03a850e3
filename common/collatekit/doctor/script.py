"""Run a training script unchanged until it iterates a DataLoader, and diagnose that loader."""

import json
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from .examine import diagnose


def diagnose_script(command: list[str], nth: int, options: dict[str, Any]) -> tuple[int, str]:
    """The exit code and the report. The script gets a process of its own, which can be ended."""
    package = Path(__file__).parents[__name__.count(".")]  # the folder may be a copy
    start = f"import sys; sys.path[0] = {str(package)!r}; from {__name__} import _run; _run()"
    with tempfile.TemporaryDirectory() as folder:
        outcome = Path(folder, "outcome.json")
        settings = json.dumps([str(outcome), nth, options])
        code = subprocess.run([sys.executable, "-c", start, settings, *command]).returncode
        if outcome.exists():
            code, report = json.loads(outcome.read_text())
            return code, report
    ending = f"failed with exit code {code}" if code else "ended"
    which = "a DataLoader" if nth == 1 else f"{nth} DataLoaders"
    return 2, (
        f"{' '.join(command)} {ending} before it iterated {which}. Give it the arguments that it "
        "trains with, or call collatekit.diagnose(loader) in it."
    )


def _run() -> None:
    outcome, nth, options = json.loads(sys.argv[1])
    iterated: list[Any] = []

    def stop_at(loader: DataLoader[Any]) -> None:
        if len(iterated) == nth or any(loader.sampler is other.sampler for other in iterated):
            return  # the doctor's own loader, or one that was passed over already
        iterated.append(loader)
        if len(iterated) < nth:
            return
        code, report = 130, "stopped"
        try:
            diagnosis = diagnose(loader, **options)
            code = int(bool(diagnosis.problems))
            report = (
                f"This is DataLoader number {nth} that the script iterates, over a "
                f"{type(loader.dataset).__name__}. For the next, use --loader {nth + 1}.\n"
                f"{diagnosis}"
            )
        except Exception as error:
            code, report = 2, f"the loader can't be examined: {error!r}"
        finally:
            Path(outcome).write_text(json.dumps([code, report]))
            for child in multiprocessing.active_children():
                child.terminate()
            sys.stdout.flush()
            # Not an exception: the script might catch it and train on, or save on its way out.
            os._exit(0)

    def watch(cls: Any) -> None:
        if original := vars(cls).get("__iter__"):
            cls.__iter__ = lambda loader: stop_at(loader) or original(loader)  # type: ignore[func-returns-value]

    def watch_subclass(cls: Any, **keywords: Any) -> None:  # which may have its own __iter__
        super(DataLoader, cls).__init_subclass__(**keywords)
        watch(cls)

    watch(DataLoader)
    DataLoader.__init_subclass__ = classmethod(watch_subclass)  # type: ignore[assignment]
    command = sys.argv[2:]
    if command[0] == "-m":
        sys.path[0], sys.argv = os.getcwd(), command[1:]
        runpy.run_module(command[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[0], sys.argv = str(Path(command[0]).resolve().parent), command
        runpy.run_path(os.path.abspath(command[0]), run_name="__main__")

"""Keep a script that the doctor runs from changing files, reporting runs or training elsewhere."""

import importlib.util
import os
import re
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

import torch

from ..leaks.places import owner_of
from .disk import protect_files
from .launching import LAUNCHERS, PYTHON

Stop = Callable[[str], NoReturn]

LOADERS = ("torch.utils.data.", "torchdata.")
POOLS = (
    "multiprocessing.pool",
    "multiprocessing.managers",
    "multiprocess.pool",  # the copy that `datasets` uses
    "multiprocess.managers",
    "concurrent.futures.process",
)
# The audit events that start a program, and which of their arguments is the command.
COMMAND_ARGUMENT = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1}

IN_ONE_PROCESS = (
    "The doctor examines one process. Fix: for this check, call the training function directly, "
    "on one device (devices=1 in Lightning, n_jobs=1 in joblib)."
)


def guard(folder: Path, stop: Stop) -> None:
    """Patch this process for good. `stop` gets the reason why the run can't go on.

    Whatever is written outside `folder` is gone when the process ends, so results belong in it.
    """
    folder = folder.resolve()
    _turn_off_trackers(folder)
    protect_files(folder)
    stop = _stop_from_any_fork(folder, stop)
    _refuse_processes(stop)
    _refuse_process_groups(stop)


def _turn_off_trackers(folder: Path) -> None:
    # Even offline, wandb may contact its servers. It gets a port of ours on which nothing listens.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        closed.detach()  # the port stays ours until the process ends
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]
    os.environ.update(
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
        WANDB_DISABLE_GIT="true",
        WANDB_DISABLE_CODE="true",
        WANDB_X_DISABLE_STATS="true",
        WANDB_X_DISABLE_META="true",
        WANDB_X_DISABLE_MACHINE_INFO="true",
        WANDB_BASE_URL=nowhere,
        WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL=nowhere,
        WANDB_DIR=str(folder),
        WANDB_CONFIG_DIR=str(folder),
        MLFLOW_TRACKING_URI=f"sqlite:///{folder / 'mlflow.db'}",
        MLFLOW_DISABLE_TELEMETRY="true",
        COMET_START_ONLINE="0",
        COMET_OFFLINE_DIRECTORY=str(folder),
    )


def _stop_from_any_fork(folder: Path, stop: Stop) -> Stop:
    """A `stop` that a forked process can call too. It passes its reason to this process."""
    if not hasattr(os, "fork"):
        return stop
    process = os.getpid()
    message = folder / "reason to stop"

    def stop_everywhere(reason: str) -> NoReturn:
        if os.getpid() == process:
            stop(reason)
        draft = folder / f"reason of {os.getpid()}"
        draft.write_text(reason)
        draft.replace(message)
        try:
            # Programs have no use for this signal, and by default it is ignored.
            os.kill(process, signal.SIGURG)
        finally:
            os._exit(1)

    def on_signal(*_: object) -> None:
        if message.exists():
            stop(message.read_text())

    def refuse_training(*_: Any, **__: Any) -> NoReturn:
        stop_everywhere(f"{script_line()} trains in a process of its own. {IN_ONE_PROCESS}")

    def after_fork() -> None:
        torch.Tensor.backward = refuse_training  # type: ignore[method-assign]
        torch.autograd.backward = torch.autograd.grad = refuse_training

    message.unlink(missing_ok=True)
    signal.signal(signal.SIGURG, on_signal)
    os.register_at_fork(after_in_child=after_fork)
    return stop_everywhere


def _refuse_processes(stop: Stop) -> None:
    """Allow a DataLoader's workers, and forked pools, which inherit the guards."""

    def check(allowed: tuple[str, ...]) -> None:
        callers = [frame.f_globals.get("__name__", "") for frame in _stack()]
        if not any(caller.startswith(allowed) for caller in callers):
            stop(f"{script_line()} starts a process of its own. {IN_ONE_PROCESS}")

    def check_start(package: Any) -> None:
        start = package.process.BaseProcess.start

        def checked_start(process: Any) -> None:
            method = getattr(process, "_start_method", None) or package.get_start_method()
            check(LOADERS + POOLS if method == "fork" else LOADERS)
            start(process)

        package.process.BaseProcess.start = checked_start

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("os.fork", "os.forkpty"):
            check(LOADERS + POOLS)
        elif event in COMMAND_ARGUMENT:
            _check_command(arguments[COMMAND_ARGUMENT[event]], stop)

    for name in ("multiprocessing", "multiprocess"):
        if importlib.util.find_spec(name):
            check_start(importlib.import_module(name))
    sys.addaudithook(audit)


def _check_command(command: Any, stop: Stop) -> None:
    """Another program has no guards, so it may neither run Python nor delete files."""
    parts = command if isinstance(command, list | tuple) else [command]
    text = " ".join(os.fsdecode(part) for part in parts)
    previous = ""
    for word in re.findall(r"[;&|]|[^\s;&|()'\"]+", text):
        name = os.path.basename(word)
        is_program = previous in ("", "-c", "run", ";", "&", "|")  # unlike in `cp train.py runs/`
        is_script = name.endswith(".sh") or (is_program and name.endswith(".py"))
        is_python = PYTHON.fullmatch(name) or name in LAUNCHERS
        if is_script or (is_python and not os.path.isdir(word)):
            stop(f"{script_line()} starts {name}, which might train. {IN_ONE_PROCESS}")
        if name in ("rm", "mv"):
            stop(
                f"{script_line()} runs {name}, from which the doctor can't protect your files. "
                "Fix: use shutil.rmtree, os.remove or shutil.move, or skip the line for this check."
            )
        previous = word


def _refuse_process_groups(stop: Stop) -> None:
    """A group of several would wait for processes that never come."""
    if not torch.distributed.is_available():
        return
    initialize = torch.distributed.init_process_group

    @wraps(initialize)
    def init_process_group(*arguments: Any, **keywords: Any) -> Any:
        size = arguments[3] if len(arguments) > 3 else keywords.get("world_size", -1)
        if size == -1:
            size = int(os.environ.get("WORLD_SIZE", 1))
        if size > 1:
            stop(f"{script_line()} waits for a group of {size} processes. {IN_ONE_PROCESS}")
        return initialize(*arguments, **keywords)

    torch.distributed.init_process_group = init_process_group
    torch.distributed.distributed_c10d.init_process_group = init_process_group


def script_line() -> str:
    """The innermost line on the stack that is not in Python, an installed package or the doctor."""
    for frame in _stack():
        file = frame.f_code.co_filename
        if owner_of(file) == "user" and not file.startswith("<"):
            return f"{os.path.relpath(file)}:{frame.f_lineno}"
    return "The script"


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back

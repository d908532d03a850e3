"""Ctrl-C, or the death of a worker, stops a run without a traceback and without hanging."""

import multiprocessing
import os
import signal
import sys
import threading
from types import TracebackType
from typing import NoReturn


def prepare() -> None:
    report, main_process = sys.unraisablehook, os.getpid()

    # Python drops what is raised in a fork hook or a `__del__`, so as workers start and end.
    def repeat_if_ctrl_c(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is not KeyboardInterrupt:
            report(dropped)
        elif os.getpid() == main_process:  # later, or it would be dropped in this hook too
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()

    sys.unraisablehook = repeat_if_ctrl_c
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_prepare_worker)


def wind_down() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.unraisablehook = lambda _: None  # a half-built DataLoader iterator fails in its `__del__`


def exit_at_once(message: str) -> NoReturn:
    """After a worker has died. torch reports that from a signal handler, which can leave a lock
    of the loader held, and the loader's own clean-up would then wait for it forever."""
    try:
        sys.stdout.flush()
        print(message, file=sys.stderr, flush=True)
        for worker in multiprocessing.active_children():
            worker.kill()
    finally:  # each further death raises again
        os._exit(1)


def _prepare_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process ends its workers
    sys.excepthook = _report_unless_hung_up


def _report_unless_hung_up(
    kind: type[BaseException], error: BaseException, traceback: TracebackType | None
) -> None:
    """The main process hangs up on a worker if it is stopped while it takes a batch over."""
    if not isinstance(error, ConnectionError | EOFError):
        sys.__excepthook__(kind, error, traceback)

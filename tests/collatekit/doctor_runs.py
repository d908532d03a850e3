"""Run the doctor on a script, with each run forked from a process that has torch loaded already."""

import contextlib
import io
import multiprocessing
import os
import sys
from unittest import mock

from collatekit.__main__ import main
from collatekit.doctor import child
from collatekit.doctor.runs import Script


def _run(folder, arguments):
    os.chdir(folder)
    child.main(*arguments)


def _start_by_forking(script, arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "torch._dynamo"])  # which an optimizer loads
    process = context.Process(target=_run, args=(os.getcwd(), arguments))
    process.start()
    process.join()
    return process.exitcode


def doctor(*words):
    """The exit code and the report of `collatekit doctor WORDS`."""
    start = Script._start if sys.platform == "win32" else _start_by_forking
    with (
        mock.patch.object(Script, "_start", start),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        code = main(["doctor", *map(str, words)])
    return code, out.getvalue()

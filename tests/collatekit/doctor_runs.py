"""Run the doctor on a script, with each run forked from a process that has done the imports.

That process is this file, run as a program. It reads one request from each line of its input.
"""

import atexit
import contextlib
import importlib
import io
import json
import os
import shutil
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from unittest import mock

import pytest

from collatekit.__main__ import main
from collatekit.doctor import child
from collatekit.doctor.runs import Script

SCRIPTS = Path(__file__).parent / "doctor_scripts"
# The slow imports of the scripts that need a framework, whose package comes first.
IMPORTS = {
    "images.py": ["lightning"],
    "point_sets.py": ["accelerate"],
    "bert.py": [
        "transformers",
        "accelerate",
        "transformers.trainer",
        "transformers.models.bert.modeling_bert",
    ],
    "scoring.py": ["transformers", "transformers.models.gpt2.modeling_gpt2"],
}


def write_script(name, edits=None):
    """Copy a script to train.py in the current folder, with each key of `edits` replaced."""
    for module in IMPORTS.get(name, []):
        if not importlib.util.find_spec(module.partition(".")[0]):
            pytest.skip(f"needs {module}")
    text = (SCRIPTS / name).read_text()
    for old, new in (edits or {}).items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path("train.py").write_text(text)
    shutil.copy(SCRIPTS / "words.py", ".")
    return text


def examine(name, edits=None, options=(), forked=True):
    """The exit code and the report for one of our scripts."""
    write_script(name, edits)
    return doctor(*options, "--", "train.py", imports=IMPORTS.get(name, []), forked=forked)


def doctor(*words, imports=(), forked=True):
    """The exit code and the report of `collatekit doctor WORDS`. An error goes to stderr."""
    start = Script._start
    if forked and hasattr(os, "fork"):
        start = staticmethod(partial(_start_by_forking, _server(*imports)))
    with (
        mock.patch.object(Script, "_start", start),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        code = main(["doctor", *map(str, words)])
    return code, out.getvalue()


@cache
def _server(*imports):
    server = subprocess.Popen(
        [sys.executable, "-B", "-m", __name__, "torch._dynamo", *imports],  # as an optimizer does
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    atexit.register(server.communicate)
    return server


def _start_by_forking(server, arguments, log):
    request = [os.getcwd(), dict(os.environ), arguments, log and str(log)]
    print(json.dumps(request), file=server.stdin, flush=True)
    return int(server.stdout.readline())


def _serve(imports):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for module in imports:
        importlib.import_module(module)
    for request in sys.stdin:
        if os.fork() == 0:
            _run(*json.loads(request))
        print(os.waitstatus_to_exitcode(os.wait()[1]), file=replies, flush=True)


def _run(folder, environment, arguments, log):
    os.chdir(folder)
    os.environ.update(environment)
    output = os.open(log or os.devnull, os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(output, stream)
    child.main(*arguments)


if __name__ == "__main__":
    _serve(sys.argv[1:])

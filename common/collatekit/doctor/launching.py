"""Read the command that starts a user's script, and run that script as Python would."""

import os
import re
import runpy
import sys
from pathlib import Path

PYTHON = re.compile(r"python[\d.]*t?(\.exe)?")
LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "mpirun", "srun", "sbatch"}
LAUNCHER_MODULES = ("torch.distributed.", "accelerate.commands.", "deepspeed.launcher.")
OPTIONS_WITH_A_VALUE = {"-W", "-X"}

FIX = "Fix: give the Python script and its arguments, as in `collatekit doctor -- train.py --lr 1`."


def script_words(command: list[str]) -> tuple[list[str], list[str]]:
    """Split a command into the interpreter's options, and the script with its arguments.

    `python -u train.py --lr 1` gives `["-u"]` and `["train.py", "--lr", "1"]`. A module keeps its
    `-m`, as in `["-m", "pkg.train"]`.
    """
    words = list(command)
    if words and PYTHON.fullmatch(Path(words[0]).name):
        del words[0]
    options = []
    while words and words[0].startswith("-") and not words[0].startswith(("-m", "-c")):
        count = 2 if words[0] in OPTIONS_WITH_A_VALUE else 1
        options += words[:count]
        del words[:count]
    if not words or words == ["-m"] or words[0].startswith("-c"):
        raise ValueError(f"the command names no script. {FIX}")

    if words[0].startswith("-m"):
        if words[0] != "-m":  # -mpkg.train
            words[:1] = ["-m", words[0].removeprefix("-m")]
        if words[1].startswith(LAUNCHER_MODULES):
            raise _launcher_error(words[1])
        return options, words

    script = Path(words[0])
    if script.name in LAUNCHERS:
        raise _launcher_error(script.name)
    if script.suffix == ".sh" or script.name in ("sh", "bash", "zsh"):
        raise ValueError(f"the doctor can't look inside a shell script ({script}). {FIX}")
    if script.suffix == ".ipynb":
        raise ValueError(f"{script} is a notebook. Fix: export it as a Python script.")
    if not script.is_file() and not (script / "__main__.py").is_file():
        raise ValueError(f"there is no file {script} in {os.getcwd()}. {FIX}")
    return options, words


def _launcher_error(name: str) -> ValueError:
    return ValueError(f"{name} starts processes of its own, and the doctor examines one. {FIX}")


def run_script(words: list[str]) -> None:
    """Run the script that `script_words` found as `__main__`."""
    if words[0] == "-m":
        sys.path[0], sys.argv = os.getcwd(), words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.path[0], sys.argv = str(Path(words[0]).resolve().parent), list(words)
        runpy.run_path(os.path.abspath(words[0]), run_name="__main__")

"""Run an entry's blocks as a reader would paste them, each once and in a namespace of its own."""

import io
import logging
import re
import traceback
from contextlib import redirect_stdout
from typing import Any

import torch

from examplekit.cases import observe

from .entry import Entry
from .snippets import Snippets, snippets


def run(entry: Entry) -> str:
    """What the fault shows today. Raises if it no longer fails, or if a fix no longer works."""
    code = snippets(entry)
    if entry.raises:
        shown = _error(entry, code.fault)
        _paste(code.plain)
    else:
        shown = _wrong_and_right(entry, code)
    if code.kit:
        _paste(code.kit)
    return shown


def _paste(block: str) -> dict[str, Any]:
    torch.manual_seed(0)
    names: dict[str, Any] = {"__name__": "__main__"}
    with redirect_stdout(io.StringIO()):
        exec(block, names)
    return names


def _error(entry: Entry, fault: str) -> str:
    """The line of the traceback that holds the entry's message."""
    try:
        _paste(fault)
    except Exception as error:
        traceback.clear_frames(error.__traceback__)  # which ends a failed loader's workers
        # The loader reports a dead worker as the cause of a second error.
        for part in (error, error.__cause__):
            for line in reversed(f"{type(part).__name__}: {part}".splitlines()):
                if entry.is_reported_by(line):
                    # File names and process ids differ from run to run.
                    return re.sub(r"/torch_\w+|(?<=pid )\d+", "...", line).rstrip()
        raise
    raise AssertionError(f"{entry.function.__name__} no longer fails")


def _wrong_and_right(entry: Entry, code: Snippets) -> str:
    """Both values, after the warning that transformers logs, if the entry names one."""
    log = io.StringIO()
    logger, handler = logging.getLogger("transformers"), logging.StreamHandler(log)
    logger.addHandler(handler)
    try:
        wrong = _paste(code.fault)["wrong"]
    finally:
        logger.removeHandler(handler)
    right = _paste(code.plain)["right"]

    outcome = observe(lambda: (wrong, right), None)
    assert outcome.as_described, f"{entry.function.__name__} no longer gives a wrong value"
    values = "wrong: {}\nright: {}".format(*outcome.values)
    if not entry.message:
        return values
    warnings = [line for line in log.getvalue().splitlines() if entry.is_reported_by(line)]
    assert warnings, f"{entry.function.__name__} no longer warns"
    return f"{warnings[0]}\n{values}"

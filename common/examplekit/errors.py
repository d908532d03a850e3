"""How a user's mistake ends: a short message on standard error, and no traceback."""

import json
import os
import re
import sys
from collections.abc import Callable
from typing import NoReturn

from collatekit import CollateError
from examplekit import interrupts

# Line ends, what starts a terminal's escape sequences, and what reverses the text after it.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class UserError(Exception):
    """Something the user can put right. The message names the place, the cause and the fix."""


def printable(text: str) -> str:
    """Text from a user's file, as one line that a terminal only shows. JSON stays valid."""
    return _CONTROLS.sub(lambda control: json.dumps(control[0]).strip('"'), text)


def note(message: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":  # under torchrun, once per machine
        print(printable(message), file=sys.stderr)


def shorten(value: object, limit: int = 60) -> str:
    """A value as it is quoted in a message."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


def require_list(inputs: object) -> None:
    """One sentence or path in place of a list would be read letter by letter."""
    if isinstance(inputs, str | os.PathLike):
        raise UserError(f"predict takes a list. Write [{shorten(inputs)}].")


def report_skipped(problems: list[str], what: str) -> None:
    """Name everything that a reader left out, and count it."""
    for problem in problems:
        note(f"skipped {problem}")
    if problems:
        note(f"skipped {len(problems)} unusable {what}{'' if len(problems) == 1 else 's'}")


def run_command(main: Callable[[], object]) -> None:
    for stream in (sys.stdout, sys.stderr):  # Windows would write a pipe in its ANSI code page
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    interrupts.prepare()
    try:
        main()
        sys.stdout.flush()
    except UserError as error:
        # From a DataLoader worker, the message comes behind the worker's traceback.
        _fail(str(error).rpartition("UserError: ")[2].strip())
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        _fail(str(error))
    except CollateError as error:  # its advice is for the program's author
        cause = str(error).rpartition("CollateError: ")[2].partition("\n")[0]
        _fail(f"{cause} Lower --batch-size, or shrink the largest samples.")
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker (pid"):  # torch has no type for this
            raise
        interrupts.exit_at_once(
            f"error: {str(error).partition('.')[0]}. That usually means too little memory. Lower "
            "--num-workers or --batch-size, and go on with --resume."
        )
    except KeyboardInterrupt:
        interrupts.wind_down()
        note("")  # ends the line of the progress bar
        note("stopped")
        sys.exit(130)


def _fail(message: str) -> NoReturn:
    sys.exit(f"error: {printable(message)}")

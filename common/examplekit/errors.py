"""How a user's mistake ends: a short message on standard error, and no traceback."""

import os
import sys
from collections.abc import Callable

from collatekit import CollateError
from examplekit import interrupts


class UserError(Exception):
    """Something the user can put right. The message names the place, the cause and the fix."""


def note(message: str) -> None:
    if os.environ.get("LOCAL_RANK", "0") == "0":  # under torchrun, once per machine
        print(message, file=sys.stderr)


def shorten(value: object, limit: int = 60) -> str:
    """A value as it is quoted in a message."""
    text = repr(value)
    return text if len(text) <= limit else f"{text[:limit]}..."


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
        sys.exit(f"error: {str(error).rpartition('UserError: ')[2].strip()}")
    except BrokenPipeError:  # as in `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        sys.exit(f"error: {error}")
    except CollateError as error:  # its advice is for the program's author
        cause = str(error).rpartition("CollateError: ")[2].partition("\n")[0]
        sys.exit(f"error: {cause} Lower --batch-size, or shrink the largest samples.")
    except KeyboardInterrupt:
        interrupts.wind_down()
        note("\nstopped")
        sys.exit(130)

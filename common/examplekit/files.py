"""Write a file or a folder so that neither a kill nor another process leaves it half done."""

import atexit
import errno
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import UserError

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


def write_atomically(path: Path, content: bytes) -> None:
    # A name per rank, since all ranks may download at once. Not per process, or kills would litter.
    partial = path.with_name(f".{path.name}.{os.environ.get('RANK', '0')}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        fix = "Free some space" if error.errno == errno.ENOSPC else "Close any program that has it"
        raise UserError(
            f"{path} can't be written ({error.strerror}), and is left as it was. {fix}."
        ) from None
    finally:
        with suppress(OSError):
            partial.unlink()


def lock(path: Path) -> Callable[[], None] | None:
    """What gives the lock back, or None if another process has it. A kill gives it back too."""
    file = path.open("ab")
    try:
        if sys.platform == "win32":
            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # not flock, which workers inherit
    except (BlockingIOError, PermissionError):
        file.close()
        return None
    except OSError:
        pass  # a file system without locks

    def release() -> None:
        if file.closed:  # by now the path may be another process's lock
            return
        file.close()
        with suppress(OSError):
            path.unlink()

    atexit.register(release)  # after a failure too
    return release


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """A folder to fill, which becomes `path` only once it is whole."""
    if path.exists():
        raise UserError(f"{path} exists already. Name a new folder, or remove that one.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        (folder := Path(scratch, path.name)).mkdir()
        yield folder
        folder.rename(path)

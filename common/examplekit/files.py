"""Write a file or a folder so that a kill at any moment leaves the old one or the new one."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import UserError


def write_atomically(path: Path, content: bytes) -> None:
    # A name per rank, since all ranks may download at once. Not per process, or kills would litter.
    partial = path.with_name(f".{path.name}.{os.environ.get('RANK', '0')}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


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

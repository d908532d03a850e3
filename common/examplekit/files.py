"""Write a file so that a kill at any moment leaves either the old one or the new one."""

import os
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    # A name per rank, since all ranks may download at once. Not per process, or kills would litter.
    partial = path.with_name(f".{path.name}.{os.environ.get('RANK', '0')}.partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)

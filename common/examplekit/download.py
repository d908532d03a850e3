"""Download a public file into the cache, once, and check it."""

import hashlib
import http.client
import os
import urllib.request
from pathlib import Path

from tqdm import tqdm

from .errors import UserError
from .files import write_atomically


def cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root) / "variable-size-batching"


def download(url: str, target: Path, sha256: str) -> None:
    if target.is_file() and hashlib.sha256(target.read_bytes()).hexdigest() == sha256:
        return
    content = bytearray()
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            size = response.length
            with tqdm(desc=target.name, total=size, unit="B", unit_scale=True) as bar:
                while chunk := response.read(2**16):
                    content += chunk
                    bar.update(len(chunk))
    except (OSError, http.client.HTTPException) as error:
        raise UserError(
            f"Couldn't download {url}: {error}. Try again, or save that file as {target}."
        ) from None
    if hashlib.sha256(content).hexdigest() != sha256:
        raise UserError(
            f"{url} doesn't have the expected checksum, so it wasn't kept. The download may have "
            "been cut short, or a proxy may have answered instead. Try again."
        )
    target.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(target, bytes(content))

"""Download a public file into the cache, once, and check it."""

import hashlib
import http.client
import os
from pathlib import Path

import torch

from .errors import UserError


def cache_folder() -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root) / "variable-size-batching"


def download(url: str, target: Path, sha256: str) -> None:
    if target.is_file() and hashlib.sha256(target.read_bytes()).hexdigest() == sha256:
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        torch.hub.download_url_to_file(url, str(target), hash_prefix=sha256)
    except (OSError, http.client.HTTPException) as error:
        raise UserError(
            f"Couldn't download {url}: {error}. Try again, or save that file as {target}."
        ) from None
    except RuntimeError:  # torch's error for another checksum
        raise UserError(
            f"{url} doesn't have the expected checksum, so it wasn't kept. The download may have "
            "been cut short, or a proxy may have answered instead. Try again."
        ) from None

"""Refuse a transformers that gives wrong results without a word."""

import re
from importlib import metadata

LOWEST = "5.23.0"  # before it, chunked attention doesn't start afresh at each packed document


def check_version() -> None:
    try:
        installed = metadata.version("transformers")
    except metadata.PackageNotFoundError:
        return
    if _numbers(installed) < _numbers(LOWEST):
        raise ImportError(
            f"collatekit.hf needs transformers {LOWEST} or newer, and {installed} is installed. "
            "Older ones give wrong logits or losses for some models.\n"
            f'Fix: pip install "transformers>={LOWEST}"'
        )


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]

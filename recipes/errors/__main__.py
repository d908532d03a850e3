"""Run every entry, and write docs/errors.md from what they show."""

import inspect
import re
import textwrap
from pathlib import Path

import torch

from . import ENTRIES
from .entry import Entry

PAGE = Path(__file__).parents[2] / "docs" / "errors.md"
VERSION = ".".join(torch.__version__.split(".")[:2])
HEAD = f"""# Error index

Search this page for your message. If there is none, look through the
[silent faults](#silent-faults). It is written by `python -m recipes.errors`, which runs each entry,
here with torch {VERSION}. The tests fail when an entry stops failing or its fix stops working.

```python
import collections
import dataclasses
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn, tensor
from torch.nn.utils.rnn import *
from torch.utils.data import DataLoader, DistributedSampler, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from collatekit import *
from collatekit.arrow import ArrowDataset
from recipes.errors.entry import close
```
"""


def section(entry: Entry, shown: str) -> str:
    source = inspect.getsource(entry.function)
    body = textwrap.dedent(source.split('"""', 2)[2]).strip()
    body = re.sub(r"^(\w+): [^=]+ =", r"\1 =", body, flags=re.MULTILINE)  # annotations are for mypy
    body = re.sub(r": Any\b| -> Any\b", "", body)
    cause = textwrap.fill(" ".join((inspect.getdoc(entry.function) or "").split()), 100)
    if entry.is_silent:
        code = body.removesuffix("return wrong, right").strip()
        return f"### {entry.title}\n\n{cause}\n\n```python\n{code}\n```\n\n```text\n{shown}\n```\n"
    setup, rest = body.split("with fails():\n")
    failing, fix = re.split(r"\n(?=\S)", rest, maxsplit=1)
    title = f"`` {entry.title} ``" if "`" in entry.title else f"`{entry.title}`"
    return (
        f"### {title}\n\n```python\n{setup}{textwrap.dedent(failing)}  # fails\n```\n\n"
        f"```text\n{shown}\n```\n\n{cause}\n\n```python\n{fix}\n```\n"
    )


def shown_by(entry: Entry) -> str:
    """Entries that need a GPU are never run for the page, so it reads the same on any machine."""
    return (
        f"Not run: this needs a GPU. Reported as: {entry.title}"
        if entry.needs == "cuda"
        else entry.run()
    )


def page(shown: dict[str, str]) -> str:
    parts = [HEAD]
    for title, silent in (("## Errors\n", False), ("## Silent faults\n", True)):
        parts += [title, *(section(e, shown[e.title]) for e in ENTRIES if e.is_silent == silent)]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page({entry.title: shown_by(entry) for entry in ENTRIES}), encoding="utf-8")

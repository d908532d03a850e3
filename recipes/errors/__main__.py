"""Run every entry, and write docs/errors.md from what they show."""

import inspect
import re
import textwrap
from pathlib import Path

import torch

from . import ENTRIES
from .entry import Entry
from .snippets import snippets

PAGE = Path(__file__).parents[2] / "docs" / "errors.md"
VERSION = ".".join(torch.__version__.split(".")[:2])
HEAD = f"""# Error index

Find your message below. If there is none, look through the silent faults. Each entry gives the fix
in plain torch, then the one with [`collatekit`](collatekit.md) where that has something to add.
Every block runs when pasted alone. Where workers are spawned, as on Windows and macOS, a block with
`num_workers` belongs under `if __name__ == "__main__":`.

`python -m recipes.errors` writes this page by running each entry, here with torch {VERSION}.
The tests fail when an entry stops failing or a fix stops working.
"""


def heading(entry: Entry) -> str:
    if entry.is_silent:
        return entry.title
    return f"`` {entry.title} ``" if "`" in entry.title else f"`{entry.title}`"


def link(entry: Entry) -> str:
    anchor = re.sub(r"[^\w -]", "", entry.title.lower()).replace(" ", "-")  # as GitHub makes it
    return f"- [{heading(entry)}](#{anchor})\n"


def section(entry: Entry, shown: str) -> str:
    code = snippets(entry)
    cause = textwrap.fill(" ".join((inspect.getdoc(entry.function) or "").split()), 100)
    parts = [f"### {heading(entry)}", f"```python\n{code.fault}\n```", f"```text\n{shown}\n```"]
    parts += [cause, "**Plain torch**", f"```python\n{code.plain}\n```"]
    if code.kit:
        parts += ["**With collatekit**", f"```python\n{code.kit}\n```"]
    return "\n\n".join(parts) + "\n"


def shown_by(entry: Entry) -> str:
    """Entries that need a GPU are never run for the page, so it reads the same on any machine."""
    return (
        f"Not run: this needs a GPU. Reported as: {entry.title}"
        if entry.needs == "cuda"
        else entry.run()
    )


def page(shown: dict[str, str]) -> str:
    contents, sections = ["## Contents\n"], []
    for title, silent in (("Errors", False), ("Silent faults", True)):
        entries = [entry for entry in ENTRIES if entry.is_silent == silent]
        by_message = sorted(entries, key=lambda entry: entry.title.lstrip("`'").casefold())
        contents += [f"**{title}**\n", "".join(map(link, by_message))]
        sections += [f"## {title}\n", *(section(entry, shown[entry.title]) for entry in entries)]
    return "\n".join([HEAD, *contents, *sections])


if __name__ == "__main__":
    PAGE.write_text(page({entry.title: shown_by(entry) for entry in ENTRIES}), encoding="utf-8")

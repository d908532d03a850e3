"""Lay the entries out as docs/errors.md."""

import inspect
import re
import textwrap
from pathlib import Path

from . import ENTRIES
from .entry import Entry
from .running import run
from .snippets import snippets

PAGE = Path(__file__).parents[2] / "docs" / "errors.md"
HEAD = """# Error index

Search this page for a few words of your message, without its numbers. In a heading, `...` stands
for the part that differs from one program to the next. If you get no message, look through the
silent faults.

Each entry gives the fix in plain torch, then the one with [`collatekit`](collatekit.md) where that
has something to add. Every block runs when pasted alone. Where workers are spawned, as on Windows
and macOS, a block with `num_workers` belongs under `if __name__ == "__main__":`.

`python -m recipes.errors` writes this page by running each block. The tests fail when an entry
stops failing or a fix stops working.
"""


def heading(entry: Entry) -> str:
    if not entry.message:
        return entry.symptom
    message = f"`` {entry.message} ``" if "`" in entry.message else f"`{entry.message}`"
    return f"{message}, {entry.symptom}" if entry.symptom else message


def link(entry: Entry) -> str:
    words = heading(entry).strip("` ").lower()
    anchor = re.sub(r"[^\w -]", "", words).replace(" ", "-")  # as GitHub makes it
    return f"- [{heading(entry)}](#{anchor})\n"


def section(entry: Entry, shown: str) -> str:
    code = snippets(entry)
    parts = [f"### {heading(entry)}", f"```python\n{code.fault}\n```", f"```text\n{shown}\n```"]
    for paragraph in (inspect.getdoc(entry.function) or "").split("\n\n"):
        parts.append(textwrap.fill(paragraph, 100, break_on_hyphens=False))
    label = "With transformers alone" if entry.needs == "transformers" else "Plain torch"
    parts += [f"**{label}**", f"```python\n{code.plain}\n```"]
    if code.kit:
        parts += ["**With collatekit**", f"```python\n{code.kit}\n```"]
    return "\n\n".join(parts) + "\n"


def page(shown: dict[Entry, str]) -> str:
    """`shown` holds what each entry's fault shows."""
    errors = [entry for entry in ENTRIES if entry.message]
    silent = [entry for entry in ENTRIES if not entry.message]
    contents, sections = ["## Contents\n"], []
    for title, entries in (("Errors", errors), ("Silent faults", silent)):
        in_order = sorted(entries, key=lambda entry: heading(entry).lstrip("`' ").casefold())
        contents += [f"**{title}**\n", "".join(map(link, in_order))]
        sections += [f"## {title}\n", *(section(entry, shown[entry]) for entry in entries)]
    return "\n".join([HEAD, *contents, *sections])


def shown_on(text: str, entry: Entry) -> str | None:
    """The output that a written page has for this entry, if it came from the same code."""
    start = f"```python\n{snippets(entry).fault}\n```\n\n```text\n"
    _, found, rest = text.partition(start)
    return rest.partition("\n```")[0] if found else None


def rewritten(old: str) -> str:
    """The page after running every entry. One that can't run here keeps its output from `old`."""
    shown = {}
    for entry in ENTRIES:
        name = entry.function.__name__
        if entry.needs == "cuda":  # never run, so that the page reads the same on any machine
            shown[entry] = f"Not run: this needs a GPU. Reported as: {entry.message}"
        elif entry.can_run:
            shown[entry] = run(entry)
        elif kept := shown_on(old, entry):
            print(f"{name} needs {entry.needs}, so it keeps the output that it had.")
            shown[entry] = kept
        else:
            raise SystemExit(
                f"The page was not written: {name} is new or has changed, "
                f"and running it needs {entry.needs}."
            )
    return page(shown)

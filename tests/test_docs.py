import re

import pytest

import collatekit
from collatekit.masking import table

from .helpers import ROOT

PAGES = sorted(page for page in [*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md")])
GENERATED = "errors.md"  # its blocks are run by tests/recipes/test_errors.py
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if BLOCK.search(p.read_text("utf-8")) and p.name != GENERATED],
    ids=name_of,
)
def test_the_python_blocks_run_and_their_assertions_hold(page, monkeypatch, tmp_path):
    monkeypatch.setattr(table, "HANDLERS", dict(table.HANDLERS))  # a page adds some
    monkeypatch.chdir(tmp_path)
    exec("\n".join(BLOCK.findall(page.read_text("utf-8"))), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_names_everything_public():
    page = (ROOT / "docs" / "collatekit.md").read_text("utf-8")
    assert [name for name in collatekit.__all__ if f"`{name}`" not in page] == []

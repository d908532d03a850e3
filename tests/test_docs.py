import re

import pytest

from collatekit.masking import table

from .helpers import ROOT

PAGES = sorted(page for page in [*ROOT.glob("*.md"), *ROOT.glob("[a-z]*/*.md")])
BLOCK = re.compile(r"```python\n(.*?)```", re.DOTALL)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=name_of
)
def test_the_python_blocks_run_and_their_assertions_hold(page, monkeypatch):
    monkeypatch.setattr(table, "HANDLERS", dict(table.HANDLERS))  # a page adds some
    exec("\n".join(BLOCK.findall(page.read_text("utf-8"))), {"__name__": __name__})


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []

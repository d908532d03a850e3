"""Every entry of the error index still fails, and its fix still works."""

import re
import sys
from contextlib import nullcontext

import pytest

from recipes.errors import ENTRIES
from recipes.errors.__main__ import PAGE, VERSION, section
from recipes.errors.entry import Entry, fails

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.function.__name__)
def test_an_entry_fails_is_fixed_and_stands_on_the_page(entry):
    if not entry.can_run:
        pytest.skip(f"needs {entry.needs}")
    shown, page = entry.run(), PAGE.read_text("utf-8")
    assert entry.title in page
    # Other versions of torch and Python word some messages differently.
    if f"torch {VERSION}." in page and sys.version_info[:2] == (3, 11) and entry.needs != "cuda":
        assert section(entry, shown) in page, "run `python -m recipes.errors`"


def test_the_page_has_no_entry_that_is_gone():
    assert PAGE.read_text("utf-8").count("\n### ") == len(ENTRIES)


def test_an_entry_that_stops_failing_is_noticed():
    def loud():
        with fails():
            pass

    def silent():
        wrong = right = 1
        return wrong, right

    for function in (loud, silent):
        with pytest.raises(AssertionError, match="no longer"):
            Entry(function, "title").run()


def test_every_reported_kind_has_an_entry(real_data):
    cases = real_data.parent / "cases" / "collate_cases.md"
    if not cases.exists():
        pytest.skip("the list of reported cases isn't beside the data")
    kinds = set(re.findall(r"^## (\w+)$", cases.read_text("utf-8"), re.MULTILINE))
    assert kinds
    assert kinds <= {entry.function.__name__ for entry in ENTRIES}


def test_the_blocks_work_when_pasted_from_the_page():
    head, *sections = PAGE.read_text("utf-8").split("\n### ")
    for text in sections:
        if "num_workers" in text:  # slow, and run above
            continue
        names = {}
        for block in re.findall(r"```python\n(.*?)```", head + text, re.DOTALL):
            with pytest.raises(Exception) if "# fails" in block else nullcontext():  # noqa: PT011
                exec(block, names)

"""Every entry of the error index still fails, and its fix still works."""

import re
import sys

import pytest

from examplekit.cases import observe
from recipes.errors import ENTRIES
from recipes.errors.__main__ import PAGE, VERSION, heading, section
from recipes.errors.entry import Entry, fails

pytestmark = pytest.mark.filterwarnings("ignore")
every_entry = pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.function.__name__)


@every_entry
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


def test_an_entry_whose_fix_stops_working_is_noticed():
    def broken_fix():
        with fails():
            int("the title")
        {}["the title"]

    with pytest.raises(KeyError):
        Entry(broken_fix, "the title").run()


def blocks_of(entry):
    """From the page itself: the fault, the plain fix, and the library's if there is one."""
    text = PAGE.read_text("utf-8").split(f"\n### {heading(entry)}\n")[1].split("\n### ")[0]
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


@every_entry
def test_each_block_works_when_pasted_alone(entry, capsys):
    if not entry.can_run:
        pytest.skip(f"needs {entry.needs}")
    fault, *fixes = blocks_of(entry)
    if entry.is_silent:
        exec(fault, {})
        assert capsys.readouterr().out
    else:
        assert observe(lambda: exec(fault, {}), entry.title).as_described
    for fix in [] if '"spawn"' in fault else fixes:  # spawning is slow, and is run above
        exec(fix, {})


@every_entry
def test_the_first_fix_is_plain_torch_and_the_second_is_the_librarys(entry):
    fault, plain, *kit = blocks_of(entry)
    assert not re.search(r"collatekit|recipes|examplekit|import \*", fault + plain)
    assert all("from collatekit" in fix and "import *" not in fix for fix in kit)
    assert all("assert" in fix for fix in (plain, *kit))


def test_the_contents_list_every_entry():
    contents = PAGE.read_text("utf-8").split("## Contents")[1].split("\n## ")[0]
    listed = re.findall(r"^- \[(.*)\]\(#", contents, re.MULTILINE)
    assert sorted(listed) == sorted(map(heading, ENTRIES))

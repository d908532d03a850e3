"""Every entry of the error index still fails, its fixes still work, and the page is current."""

import re

import pytest

from recipes.errors import ENTRIES, page
from recipes.errors.entry import Entry, fails
from recipes.errors.running import run
from recipes.errors.snippets import snippets

pytestmark = pytest.mark.filterwarnings("ignore")
TEXT = page.PAGE.read_text("utf-8")
STALE = "run `python -m recipes.errors`"
TAKE_SECONDS = {"lambda_collate_spawn", "local_namedtuple", "detector_without_boxes"}


def case(entry):
    name = entry.function.__name__
    marks = [pytest.mark.skipif(not entry.can_run, reason=f"needs {entry.needs}")]
    if name in TAKE_SECONDS or entry.needs == "transformers":
        marks.append(pytest.mark.slow)
    return pytest.param(entry, id=name, marks=marks)


@pytest.mark.parametrize("entry", [case(entry) for entry in ENTRIES])
def test_the_pasted_fault_fails_and_the_pasted_fixes_work(entry):
    shown = run(entry)
    # Releases word a message differently, and transformers draws other random weights.
    if not entry.message and entry.needs != "transformers":
        assert shown == page.shown_on(TEXT, entry), STALE


def test_the_page_is_current():
    shown = {entry: page.shown_on(TEXT, entry) for entry in ENTRIES}
    assert page.page(shown) == TEXT, STALE
    assert [entry for entry in ENTRIES if not entry.is_reported_by(shown[entry])] == []


def test_the_first_fix_is_plain_torch_and_the_second_is_the_librarys():
    for entry in ENTRIES:
        fault, plain, kit = snippets(entry)
        assert not re.search(r"collatekit|recipes|examplekit|\braise\b", fault + plain), entry
        assert "assert" in plain, entry
        assert kit is None or ("from collatekit" in kit and "assert" in kit), entry


def test_the_contents_list_every_entry_once():
    listed = re.findall(r"^- \[(.*)\]\(#(.*)\)$", TEXT, re.MULTILINE)
    assert sorted(title for title, _ in listed) == sorted(re.findall(r"\n### (.*)", TEXT))
    assert len({anchor for _, anchor in listed}) == len(ENTRIES)


IN_EVERYONES_MESSAGE = [
    "1D CPU int64",
    "batch sizes > 1",
    "class 0 is predicted",
    "conv2d()",
    "greater than 0",
    "hidden[0]",
    "mat1 and mat2",
    "more than 1 value",
    "of length 3000",
    "offsets[0] has to be 0",
    "received 0 items",
    "shape [N, 4]",
]


def test_no_heading_has_a_number_that_only_our_toy_data_gives():
    headings = "\n".join(re.findall(r"\n### (.*)", TEXT))
    for words in IN_EVERYONES_MESSAGE:
        headings = headings.replace(words, "")
    assert re.findall(r".*\d.*", headings) == []


def loud():
    """The cause."""
    with fails():
        int("1")
    assert int("2") == 2


def another_error():
    """The cause."""
    with fails():
        int("one")
    assert int("2") == 2


def silent():
    """The cause."""
    wrong = 1
    right = 1
    return wrong, right


def no_warning():
    """The cause."""
    wrong = 1
    right = 2
    return wrong, right


def broken_fix():
    """The cause."""
    with fails():
        int("the message")
    assert int("2") == 3, "the fix is wrong"


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (loud, "no longer fails"),
        (another_error, "invalid literal"),
        (silent, "no longer gives a wrong value"),
        (no_warning, "no longer warns"),
        (broken_fix, "the fix is wrong"),
    ],
)
def test_an_entry_that_has_gone_stale_is_noticed(function, complaint):
    with pytest.raises((AssertionError, ValueError), match=complaint):
        run(Entry(function, "the message"))


def test_an_entry_that_cannot_run_here_stays_on_the_page(monkeypatch, capsys):
    monkeypatch.setattr(Entry, "can_run", False)
    assert page.rewritten(TEXT) == TEXT
    assert "no_pad_token needs transformers" in capsys.readouterr().out


def test_the_page_is_not_written_if_a_new_entry_cannot_run_here(monkeypatch):
    monkeypatch.setattr(page, "ENTRIES", [Entry(loud, "the message", needs="no_such_package")])
    with pytest.raises(SystemExit, match=r"loud is new.*needs no_such_package"):
        page.rewritten(TEXT)

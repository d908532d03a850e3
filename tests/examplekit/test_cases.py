import pytest
import torch

from examplekit.cases import Cases, Mismatch, run_cases
from examplekit.errors import UserError


def mismatch():
    """Fails loudly."""
    torch.ones(2) + torch.ones(3)


def agree():
    """Doesn't fail."""
    return Mismatch(torch.ones(1), torch.ones(1))


def cases_of(function, raises):
    cases = Cases()
    cases.add(cause="The cause.", fix="The fix.", raises=raises)(function)
    return cases


def test_a_case_shows_its_lines_its_error_its_cause_and_its_fix(capsys):
    run_cases(cases_of(mismatch, "must match"), [])
    output = capsys.readouterr().out
    for words in (
        "torch.ones(2) + torch.ones(3)",
        "RuntimeError: The size",
        "The cause",
        "The fix",
    ):
        assert words in output


@pytest.mark.parametrize(
    ("function", "raises"),
    [(mismatch, "other words"), (mismatch, None), (agree, None), (agree, "x")],
)
def test_a_case_that_does_not_fail_as_described_fails_the_command(function, raises):
    with pytest.raises(SystemExit, match=function.__name__):
        run_cases(cases_of(function, raises), [])


def test_list_raise_and_an_unknown_name(capsys):
    cases = cases_of(mismatch, "must match")
    run_cases(cases, ["--list"])
    assert capsys.readouterr().out == "mismatch  Fails loudly.\n"
    with pytest.raises(RuntimeError, match="must match"):
        run_cases(cases, ["mismatch", "--raise"])
    with pytest.raises(UserError, match="The cases are: mismatch"):
        run_cases(cases, ["other"])

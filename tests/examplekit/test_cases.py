import pytest
import torch

from examplekit.cases import Case, Values, fails, run_cases
from examplekit.errors import UserError


def loud():
    """Fails loudly."""
    with fails():
        torch.ones(2) + torch.ones(3)

    # Cause: The sizes
    # differ.
    # Fix: Make them
    # equal.
    fixed = torch.ones(2) + torch.ones(2)
    right = torch.tensor([2, 2])
    return Values(right, fixed)


LOUD = Case(loud, "must match")


def silent(wrong, fix):
    """A case in which [1.0] is right, and whose fix gives `fix()`."""

    def case():
        """Fails silently."""
        right = torch.ones(1)

        # Cause: The cause.
        # Fix: The fix.
        fixed = torch.tensor(fix())
        return Values(right, fixed, torch.tensor(wrong))

    return case


def no_error():
    """Doesn't fail."""
    with fails():
        right = torch.ones(1)

    # Cause: The cause.
    # Fix: The fix.
    fixed = torch.ones(1)
    return Values(right, fixed)


def test_a_case_shows_its_fault_its_error_its_cause_and_its_fix(capsys):
    run_cases([LOUD], [])
    assert (
        capsys.readouterr().out
        == """\
=== loud: Fails loudly.
    with fails():
        torch.ones(2) + torch.ones(3)

  raised: RuntimeError: The size of tensor a (2) must match the size of tensor b (3) at \
non-singleton dimension 0
  cause:  The sizes differ.
  fix:    Make them equal.

    fixed = torch.ones(2) + torch.ones(2)
    right = torch.tensor([2, 2])

  right:  [2, 2]
  fixed:  [2.0, 2.0]
  The fix holds on the same samples.

1 of 1 cases failed as described, and their fixes hold.
"""
    )


def test_a_silent_case_shows_the_wrong_the_right_and_the_fixed_value(capsys):
    run_cases([Case(silent([3.0], lambda: [1.0]), None)], [])
    output = capsys.readouterr().out
    assert "  wrong:  [3.0]\n  right:  [1.0]\n" in output
    assert "  fixed:  [1.0]\n  The fix holds" in output


@pytest.mark.parametrize(
    ("function", "raises", "reason"),
    [
        (loud, "other words", 'should raise "other words"'),
        (loud, None, "should give a wrong value"),
        (no_error, "words", "no longer fails"),
        (silent([1.0], lambda: [1.0]), None, "should give a wrong value"),
        (silent([3.0], lambda: [1.0]), "words", 'should raise "words"'),
        (silent([3.0], lambda: [1.001]), None, "The fix gives [1.001], but [1.0] is right"),
        (silent([3.0], lambda: [torch.nan]), None, "The fix gives [nan]"),
        (silent([3.0], lambda: [1.0, 1.0]), None, "The fix gives [1.0, 1.0]"),
        (silent([3.0], lambda: 1 / 0), None, "ZeroDivisionError"),
    ],
)
def test_a_case_that_fails_otherwise_or_whose_fix_fails_fails_the_command(
    function, raises, reason, capsys
):
    case = Case(function, raises)
    with pytest.raises(SystemExit, match=f"these did not: {case.name}."):
        run_cases([case], [])
    output = capsys.readouterr().out
    assert reason in output
    assert "The fix holds" not in output


def test_list_raise_and_an_unknown_name(capsys):
    run_cases([LOUD], ["--list"])
    assert capsys.readouterr().out == "loud  Fails loudly.\n"
    with pytest.raises(RuntimeError, match="must match"):
        run_cases([LOUD], ["loud", "--raise"])
    with pytest.raises(UserError, match="The cases are: loud"):
        run_cases([LOUD], ["other"])

"""The outcome of a check, in fields and in words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..leaks import Cause, Leak, describe
from ..leaks.headlines import headline
from ..leaks.places import Place, locate
from .running import Caller


@dataclass(frozen=True, repr=False)
class InvarianceReport:
    """What `check_invariance` found. Write `assert report.ok, report` in a test.

    Attributes:
        ok: True only if all of the output was compared and nothing differed. `bool(report)` is
            the same.
        error: The largest difference in outputs or gradients, relative to their size.
        layer: The name of the first module in which padding reaches a real position that the
            output uses. It is "" for the model's own forward, and None if there is no leak.
        checked: False if there was no way to tell: the samples have one size or are padded to a
            fixed width, the model gives two results for one batch, a result is NaN even alone, or
            a part of the output can't be compared.
        message: The report in words, which is what printing it shows.
        unseen: What could not be compared, such as a training mode that raises an error.
        line: The line of that leak, as in "model.py:42, in Net.forward:  return x.mean(1)". It is
            None if there is no leak, or no line to blame, as in an `nn.Sequential`.
    """

    ok: bool
    error: float
    layer: str | None
    checked: bool
    message: str
    unseen: tuple[str, ...] = ()
    line: str | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return self.message


RANDOM = (
    "the result is random, even without dropout and torch's other random numbers. Switch off the "
    "randomness or the state in the model or the collate function."
)
NAN_ALONE = (
    "the output or its gradient holds NaN or nothing finite, even for a sample alone. Look for an "
    "empty sample, one with no targets, a mask the wrong way round, or a division by zero."
)
_RETURN_ITS_INPUTS = (
    "Have forward return what goes into the loss, such as logits or embeddings, or each term of a "
    "total by itself."
)


def passed(samples: int, error: float, unseen: list[str]) -> InvarianceReport:
    message = (
        f"Batch invariant: {samples} samples give the same in a batch as alone (largest relative "
        f"difference {error:.1e})."
    )
    if unseen:
        message += f"\nNot checked: {'; '.join(unseen)}."
    return InvarianceReport(True, error, None, True, message, tuple(unseen))


def unchecked(reason: str, error: float = 0.0) -> InvarianceReport:
    return InvarianceReport(False, error, None, False, f"Nothing was checked: {reason}")


def partly_checked(error: float, unseen: list[str], fix: str) -> InvarianceReport:
    message = f"Not checked: {'; '.join(unseen)}. The rest is batch invariant.\n{fix}"
    return InvarianceReport(False, error, None, False, message, tuple(unseen))


def of_leak(leak: Leak, mode: str, error: float, remarks: Sequence[str] = ()) -> InvarianceReport:
    """`error` stands in for the size of a leak that has none of its own."""
    place = _seen_from_outside(leak.call.place)
    leak = replace(leak, call=replace(leak.call, place=place))
    lines = [_headline(leak), *describe(leak), *remarks]
    if leak.cause is Cause.BY_DESIGN:
        lines.append(_RETURN_ITS_INPUTS)
    report = _failed(mode, lines, error if leak.size is None else leak.size, place.module)
    return replace(report, line=str(place.line) if place.line else None)


def of_row(mode: str, part: str, error: float, remarks: list[str]) -> InvarianceReport:
    causes = (
        "No single operation explains it. Look for a sort that isn't undone, a view that should "
        "be a transpose, or a whole number that counts the padding."
    )
    finding = f"a sample's part of {part} isn't what it gives alone."
    return _failed(mode, [finding, *(remarks or [causes])], error)


def of_scalar(mode: str, error: float) -> InvarianceReport:
    crosses = "a scalar crosses the batch. It is no sum or weighted mean of the samples' own."
    return _failed(mode, [crosses, _RETURN_ITS_INPUTS], error)


def of_gradient(parameter: str, error: float) -> InvarianceReport:
    lines = [
        f"the outputs agree, but the batch moves the gradients by {error:.1e}.",
        f'The last parameter that is off is "{parameter}". After it, look for a detach(), a hook '
        "or a backward() of your own that reads the padding.",
    ]
    return _failed("", lines, error, layer=parameter.rpartition(".")[0])


def _failed(mode: str, lines: list[str], error: float, layer: str = "") -> InvarianceReport:
    """`mode` is "" for evaluation, or else such as " in training mode"."""
    message = f"Not batch invariant{mode}: " + "\n  ".join(lines)
    return InvarianceReport(False, error, layer, True, message)


def _seen_from_outside(place: Place) -> Place:
    """Without the line that called `check_invariance`, and without the check's own module."""
    _, outside = locate("", "")
    if place.line == outside.line:
        place = replace(place, line=None)
    if place.users_line == outside.users_line:
        place = replace(place, users_line=None)
    if place.module_class == Caller.__name__:
        place = replace(place, module_class="")
    return place


def _headline(leak: Leak) -> str:
    # Here there is no script whose own randomness could explain it.
    if leak.cause is Cause.UNKNOWN:
        leak = replace(leak, cause=Cause.MATES)
    return headline(leak, "a sample", "the others", "these samples", "the loss")

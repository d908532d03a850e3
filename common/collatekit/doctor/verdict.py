"""The part of the doctor's report that is about the model and the loss."""

from dataclasses import dataclass

from ..leaks import Cause, Leak, describe
from ..leaks.fixed_width import padded_to_fixed_width
from ..leaks.headlines import headline
from .choosing import Choice
from .step import Step

PASSED, FOUND, NOT_CHECKED = 0, 1, 2  # the exit codes


@dataclass
class Verdict:
    code: int
    lines: list[str]


def not_checked(reason: str) -> Verdict:
    return Verdict(NOT_CHECKED, [f"Model and loss: not checked, because {reason}"])


def judged(leaks: list[Leak], step: Step) -> Verdict:
    in_model = [leak for leak in leaks if not leak.in_loss]
    in_loss = [leak for leak in leaks if leak.in_loss]
    lines = []
    for leak in in_model:
        lines += _paragraph(f"Model: {_headline(leak, step)}", leak)
    if not in_model:
        short, long = _names(step)
        lines.append(f"Model: {short} and {long} give the same together as apart.")
    for leak in in_loss:
        lines += _paragraph(f"Loss: {_headline(leak, step)}", leak)
    if not step.has_loss:
        lines.append(
            "The script had made no optimizer, so it was stopped after its first predictions. "
            f"If it trains later, use --loader {max(step.loaders) + 1}."
        )
    elif not in_loss:
        lines.append("Loss: no padded position counts.")
    unchecked = _unchecked_parts(step)
    lines += [f"Not checked: {part}" for part in unchecked]

    if any(leak.is_fault for leak in leaks):
        return Verdict(FOUND, lines)
    is_unsure = unchecked or any(leak.cause is Cause.UNKNOWN for leak in leaks)
    return Verdict(NOT_CHECKED if is_unsure else PASSED, lines)


def _unchecked_parts(step: Step) -> list[str]:
    parts = []
    if step.is_compiled:
        parts.append("the compiled model. It ran without torch.compile here.")
    short, long = step.plan.earlier
    shapes = step.choices[0].own_shapes, step.choices[1].own_shapes
    if call := padded_to_fixed_width(short, long, shapes):
        parts.append(
            f"a tensor of shape {list(call.shape)} that is padded to a fixed width. A sample has "
            "that padding alone too. For this check, pad to the longest in the batch.\n"
            f"  {call.place.users_line or call.place.line}"
        )
    return parts


def _paragraph(first_line: str, leak: Leak) -> list[str]:
    return [first_line, *(f"  {line}" for line in describe(leak))]


def _headline(leak: Leak, step: Step) -> str:
    names = _names(step)
    sample, mate = names[leak.reference], names[1 - leak.reference]
    return headline(leak, sample, mate, " and ".join(names), loss="it")


def _names(step: Step) -> list[str]:
    """Such as "sample 17 (length 4)", with the dims in which the two samples differ."""
    short, long = step.choices
    return [_name(short, long), _name(long, short)]


def _name(choice: Choice, other: Choice) -> str:
    for shapes, others in ((choice.own_shapes, other.own_shapes), (choice.shapes, other.shapes)):
        for own, theirs in zip(shapes, others, strict=False):
            sizes = [size for size, its in zip(own, theirs, strict=False) if size != its]
            if sizes:
                size = f"length {sizes[0]}" if len(sizes) == 1 else "×".join(map(str, sizes))
                return f"sample {choice.index} ({size})"
    return f"sample {choice.index}"

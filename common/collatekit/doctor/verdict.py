"""The part of the doctor's report that is about the model and the loss."""

from dataclasses import dataclass

from ..leaks import Cause, Leak, describe
from ..leaks.calls import upstream
from ..leaks.fixed_width import padded_to_fixed_width
from ..leaks.headlines import headline
from .choosing import Choice
from .padding import joined
from .step import Step
from .widths import Field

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
        lines.append("These are the script's first predictions. It had made no optimizer by then.")
    elif not in_loss and any(leak.cause is Cause.UNKNOWN for leak in in_model):
        lines.append("Loss: not checked, because it comes after that line.")
    elif not in_loss:
        lines.append("Loss: no padded position counts.")
    if not leaks:
        lines += _compared_fields(step)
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
    for line in step.other_optimizers:
        parts.append(
            f"the parameters of the optimizer from {line}. They take no part in the first "
            "backward(), and nothing after it is run. To check them, put their step first."
        )
    short, long = step.plan.earlier
    shapes = step.choices[0].own_shapes, step.choices[1].own_shapes
    if call := padded_to_fixed_width(short, long, shapes):
        parts.append(
            f"a tensor of shape {list(call.shape)} that is padded to a fixed width. A sample has "
            "that padding alone too. For this check, pad to the longest in the batch.\n"
            f"  {call.place.users_line or call.place.line}"
        )
    elif names := [field.name for field in _of_one_size(step) if field.is_filled_up]:
        parts.append(
            f"{joined(names)}, which the collate function pads to a fixed width. A sample has that "
            "padding alone too. For this check, pad to the longest in the batch."
        )
    return parts


def _compared_fields(step: Step) -> list[str]:
    """A dataset may pad a field itself, and that looks like any other field of one size."""
    varying = [field.name for field in step.widths if field.varies]
    fixed = [field.name for field in _of_one_size(step) if not field.is_filled_up]
    if not varying or not fixed:
        return []
    return [
        f"Compared at two sizes: {joined(varying)}. Of one size in all samples: {joined(fixed)}. "
        "If the dataset pads there, that padding wasn't checked."
    ]


def _of_one_size(step: Step) -> list[Field]:
    """But for those that the step doesn't use. Its batch may have another number of samples."""
    used = [call.shape for call in upstream(step.trace.outputs) if call.name == "input"]

    def is_used(field: Field) -> bool:
        return any(len(shape) == len(field.shape) and max(field.shape) in shape for shape in used)

    return [field for field in step.widths if not field.varies and is_used(field)]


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

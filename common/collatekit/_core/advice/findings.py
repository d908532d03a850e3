"""What the examination of each field adds to: rules, problems and notes."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from .calls import Call, Path, Rules, dotted
from .sketch import Sketch

Column = list[tuple[int, Sketch]]  # by sample index; inside a list, an index comes once per item

ITEMS = "*"  # in a path, the items of a list
SHOWN_INDICES = 10


def list_indices(indices: Sequence[int]) -> str:
    shown = ", ".join(map(str, indices[:SHOWN_INDICES]))
    if len(indices) > SHOWN_INDICES:
        return f"{shown} and {len(indices) - SHOWN_INDICES:,} more"
    return shown


@dataclass(frozen=True)
class Problem:
    """Something that no rule should paper over. `indices` are the dataset's, all that were seen."""

    field: str
    indices: list[int]
    description: str

    def __str__(self) -> str:
        if not self.indices:
            return self.description
        noun = "samples" if len(self.indices) > 1 else "sample"
        text = f"{noun} {list_indices(self.indices)}: {self.description}"
        return f'field "{self.field}", {text}' if self.field else text


@dataclass
class Findings:
    pins_dtypes: bool  # for batches yet to come; an error is about one batch
    has_channels: bool = True  # False once the user says that every dim is a length
    optional: Sequence[str] = ()  # the fields that the user has given Maybe
    rules: Rules = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)  # the field, and the sentence
    columns: dict[Path, Column] = field(default_factory=dict)  # each field's sound samples
    records: dict[Path, type] = field(default_factory=dict)
    keys: dict[Path, list[Hashable]] = field(default_factory=dict)  # of each record, in any sample
    pads: dict[Path, tuple[Call, tuple[int, ...]]] = field(default_factory=dict)  # and its dims

    def problem(self, path: Path, indices: Iterable[int], text: str) -> None:
        if distinct := sorted(set(indices)):
            self.problems.append(Problem(dotted(path), distinct, text))

    def loader_problem(self, text: str) -> None:
        """A problem of no field and no sample."""
        self.problems.append(Problem("", [], text))

    def note(self, path: Path, text: str) -> None:
        subject = f'Field "{dotted(path)}"' if path else "The sample"
        self.notes.append((dotted(path), f"{subject} {text}"))

    def remark(self, text: str) -> None:
        """A note on no field."""
        self.notes.append(("", text))

    def without_odd(
        self, column: Column, path: Path, complaint: Callable[[Sketch], str | None]
    ) -> Column:
        """Report the samples that there is a complaint about, and return the others."""
        by_complaint: dict[str | None, Column] = {}
        for index, sketch in column:
            by_complaint.setdefault(complaint(sketch), []).append((index, sketch))
        for text, odd in by_complaint.items():
            if text:
                self.problem(path, (index for index, _ in odd), text)
        return by_complaint[None]

    def sizes(self, path: Path) -> dict[int, tuple[int, ...]]:
        """By sample index: a field's sizes in its padded dims, or in its first if it has none."""
        dims = self.pads[path][1] if path in self.pads else (0,)
        return {
            index: tuple(0 if sketch.shape == (0,) else sketch.shape[dim] for dim in dims)
            for index, sketch in self.columns[path]
            if sketch.shape and ITEMS not in path
        }

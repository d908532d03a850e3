"""What the examination of each field adds to: fields, problems, notes and sizes."""

from collections.abc import Callable, Hashable, Iterable

from .._core.shapes import Shape
from .diagnosis import Field, Problem
from .sketch import Sketch

Path = tuple[Hashable, ...]
Column = list[tuple[int, Sketch]]  # by dataset index; inside a list, an index comes once per item

ITEMS = "*"  # in a path, the items of a list


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


class Findings:
    def __init__(self) -> None:
        self.fields: list[Field] = []
        self.problems: list[Problem] = []
        self.notes: list[str] = []
        self.sizes: dict[str, dict[int, Shape]] = {}  # of each padded field, by dataset index

    def problem(self, path: Path, indices: Iterable[int], text: str) -> None:
        if distinct := sorted(set(indices)):
            self.problems.append(Problem(dotted(path), distinct, text))

    def note(self, path: Path, text: str) -> None:
        self.notes.append(f'Field "{dotted(path)}" {text}' if path else f"The sample {text}")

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

    def add_field(self, column: Column, path: Path) -> None:
        sketches = [sketch for _, sketch in column]
        ranges = []
        for dim in range(max(len(sketch.shape) for sketch in sketches)):
            sizes = {sketch.shape[dim] for sketch in sketches if dim < len(sketch.shape)}
            ranges.append(f"{min(sizes)}..{max(sizes)}" if len(sizes) > 1 else str(min(sizes)))
        types = "/".join(sorted({sketch.cls.__name__ for sketch in sketches}))
        dtypes = "/".join(sorted({str(s.dtype) for s in sketches if s.dtype and 0 not in s.shape}))
        shape = f"[{', '.join(ranges)}]" if ranges else ""
        self.fields.append(Field(dotted(path), types, dtypes.replace("torch.", ""), shape))

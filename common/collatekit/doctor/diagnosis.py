"""What `diagnose` found, and how it is printed."""

from dataclasses import dataclass, field

from .._core.advice.findings import Problem, list_indices
from ..collate import Collate


@dataclass
class Field:
    path: str
    type: str
    dtype: str = ""
    shape: str = ""  # such as [3, 16..64, 16..64]
    odd: list[int] = field(default_factory=list)
    random_padding: float | None = None  # shares of the padded batches
    bucketed_padding: float | None = None


@dataclass(repr=False)
class Diagnosis:
    """What `diagnose` found. Print it for the report.

    Attributes:
        collate: A `Collate` for the sound samples.
        fields: The rows of the report's table, one for each field of a sample.
        problems: What no rule should paper over, such as a sample that fails to load. Each has a
            `field`, the dataset's `indices` and a `description`.
        notes: Sentences on what works but deserves a look.
        samples_read: How many samples were read.
        samples_in_all: How many there are, or None for a stream that wasn't read to its end.
        batch_size: The batch size for which the share of padding is shown.
        tried: What was run of the user's own loader, and what wasn't.
    """

    collate: Collate
    fields: list[Field]
    problems: list[Problem]
    notes: list[str]
    samples_read: int
    samples_in_all: int | None
    batch_size: int
    tried: str = ""

    def __repr__(self) -> str:
        if self.samples_read == self.samples_in_all:
            lines = [f"Read all {self.samples_read:,} samples."]
        else:
            whole = "a longer stream" if self.samples_in_all is None else f"{self.samples_in_all:,}"
            lines = [
                f"Read {self.samples_read:,} samples of {whole}. To read them all, use --all or "
                "max_samples=None."
            ]
        lines += [self.tried] * bool(self.tried)
        if self.fields:
            lines += ["", *self._table()]
        for title, entries in (("Problems", self.problems), ("Notes", self.notes)):
            if entries:
                lines += ["", f"{title}:", *(f"- {entry}" for entry in entries)]
        if self.fields:
            call = repr(self.collate)
            rules = ("Collate", "Keep", "Maybe", "Pack", "Pad", "Stack")
            names = [name for name in rules if f"{name}(" in call]
            verdict = "For the sound samples, use:" if self.problems else "No problems. Use:"
            lines += ["", verdict]
            lines += ["import torch"] * ("torch." in call)
            lines += [f"from collatekit import {', '.join(names)}", f"collate_fn = {call}"]
        return "\n".join(lines)

    def _table(self) -> list[str]:
        rows = [["field", "type", "dtype", "shape", "padding: random", "bucketed", "odd samples"]]
        for f in self.fields:
            shares = [
                "" if x is None else f"{x:.0%}" for x in (f.random_padding, f.bucketed_padding)
            ]
            rows.append(
                [f.path or "(sample)", f.type, f.dtype, f.shape, *shares, list_indices(f.odd)]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if any(f.random_padding is not None for f in self.fields):
            lines.append(
                f"Batches of {self.batch_size}; bucketed is BucketBatchSampler on that field."
            )
        return lines

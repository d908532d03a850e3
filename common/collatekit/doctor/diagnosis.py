"""What `diagnose` found, and how it is printed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..collate import Collate

SHOWN_INDICES = 10


def list_indices(indices: Sequence[int]) -> str:
    more = f" and {len(indices) - SHOWN_INDICES:,} more" if len(indices) > SHOWN_INDICES else ""
    return f"{', '.join(map(str, indices[:SHOWN_INDICES]))}{more}"


@dataclass(frozen=True)
class Problem:
    """Something that no rule should paper over. `indices` are the dataset's, all that were seen."""

    field: str
    indices: list[int]
    description: str

    def __str__(self) -> str:
        place = f'field "{self.field}", ' if self.field else ""
        samples = f"sample{'s' * (len(self.indices) > 1)} {list_indices(self.indices)}"
        return f"{place}{samples}: {self.description}" if self.indices else self.description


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
    collate: Collate
    fields: list[Field]
    problems: list[Problem]
    notes: list[str]
    samples_read: int
    samples_in_all: int | None  # None for a stream that wasn't read to its end
    batch_size: int

    def __repr__(self) -> str:
        if self.samples_read == self.samples_in_all:
            lines = [f"Read all {self.samples_read:,} samples."]
        else:
            whole = "a longer stream" if self.samples_in_all is None else f"{self.samples_in_all:,}"
            lines = [
                f"Read {self.samples_read:,} samples of {whole}. To read them all, use --all or "
                "max_samples=None."
            ]
        if self.fields:
            lines += ["", *self._table()]
        for title, entries in (("Problems", self.problems), ("Notes", self.notes)):
            if entries:
                lines += ["", f"{title}:", *(f"- {entry}" for entry in entries)]
        if self.fields:
            call = repr(self.collate)
            names = [
                name for name in ("Collate", "Keep", "Pack", "Pad", "Stack") if f"{name}(" in call
            ]
            lines += [
                "",
                "Once the problems are mended, use:" if self.problems else "No problems. Use:",
            ]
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

"""What `diagnose` found, and how it is printed."""

from dataclasses import dataclass, field

from .._core.advice.findings import Problem, list_indices
from ..collate import Collate

_RULE_NAMES = ("Collate", "Keep", "Maybe", "Pack", "Pad", "Stack")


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
        tried: What was run of the user's own loader, and what its batches hold.
        not_tried: What wasn't run of it.
        loader_works: Whether the loader's own collate function batched all that was tried.
        needs_collate: Whether `collate` is advised. It isn't if the loader's own function batches
            the sound samples, or if `collate` didn't.
        plain_collate: `collate` with plain=True, or None if that changes nothing or fails.
        stream_failed: Whether a stream raised an error after which it couldn't go on.
    """

    collate: Collate
    fields: list[Field]
    problems: list[Problem]
    notes: list[str]
    samples_read: int
    samples_in_all: int | None
    batch_size: int
    tried: str = ""
    # A stored pickle may lack these, and then reads the class's defaults.
    not_tried: tuple[str, ...] = ()
    loader_works: bool = False
    needs_collate: bool = True
    plain_collate: Collate | None = None
    stream_failed: bool = False

    def __repr__(self) -> str:
        return self.report()

    def report(self, advice: bool = True, model_follows: bool = False) -> str:
        """The text that `print` shows.

        Args:
            advice: Whether to end with the code of a collate function, where one is needed.
            model_follows: Whether the model is examined next, and so isn't listed as not tried.
        """
        lines = self._what_was_tried(model_follows)
        if self.fields and (self.problems or not self.loader_works):
            lines += ["", *self._table()]
        for title, entries in (("Problems", self.problems), ("Notes", self.notes)):
            if entries:
                lines += ["", f"{title}:", *(f"- {entry}" for entry in entries)]
        if advice and self.candidate_collates():
            lines += ["", *self._advice()]
        return "\n".join(lines)

    def candidate_collates(self) -> list[Collate]:
        """The collate functions to try in place of the loader's own, the least change first.

        Each has batched the sound samples. There are none if the loader's own does that too.
        """
        if not (self.needs_collate and self.fields):
            return []
        if self.plain_collate is None:
            return [self.collate]
        return [self.plain_collate, self.collate]

    def candidates(self) -> list[str]:
        """`candidate_collates` as code to paste: the imports, and then `collate_fn = ...`."""
        return [_as_code(collate) for collate in self.candidate_collates()]

    def _what_was_tried(self, model_follows: bool) -> list[str]:
        sentences = [self._what_was_read()]
        not_tried = list(self.not_tried)
        if not_tried and not model_follows:
            not_tried.append("the model")
        if not_tried:
            sentences.append(f"Not tried: {', '.join(not_tried)}.")
        lines = [self.tried, " ".join(sentences)]
        return [line for line in lines if line]

    def _what_was_read(self) -> str:
        read = f"{self.samples_read:,} samples"
        if self.samples_read == self.samples_in_all:
            return f"Read all {read}."
        if self.stream_failed:
            return f"Read {read}, until the stream failed."
        whole = "a longer stream" if self.samples_in_all is None else f"{self.samples_in_all:,}"
        return f"Read {read} of {whole}. To read them all, use --all or max_samples=None."

    def _advice(self) -> list[str]:
        lines = ["The collate function below was tried on the samples, but not through the model."]
        if self.plain_collate is not None:
            settings = "".join(repr(self.plain_collate).rpartition("plain=True")[1:])[:-1]
            lines.append(f"If the model takes bare tensors, as under Trainer, add {settings}.")
        lines.append("For the sound samples, use:" if self.problems else "Use:")
        return [*lines, _as_code(self.collate)]

    def _table(self) -> list[str]:
        rows = [["field", "type", "dtype", "shape", "padding: random", "bucketed", "odd samples"]]
        for f in self.fields:
            shares = [_percent(f.random_padding), _percent(f.bucketed_padding)]
            name = f.path or "(sample)"
            rows.append([name, f.type, f.dtype, f.shape, *shares, list_indices(f.odd)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        if any(f.random_padding is not None for f in self.fields):
            lines.append(
                f"Batches of {self.batch_size}; bucketed is BucketBatchSampler on that field."
            )
        return lines


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _as_code(collate: Collate) -> str:
    call = repr(collate)
    names = [name for name in _RULE_NAMES if f"{name}(" in call]
    lines = [f"from collatekit import {', '.join(names)}", f"collate_fn = {call}"]
    if "torch." in call:
        lines.insert(0, "import torch")
    return "\n".join(lines)

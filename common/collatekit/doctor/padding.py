"""What a loader's own batches hold: which fields are padded, with what, and how much.

The samples are looked for in the batch by value, since a collate function may rename and sort:

    samples      batch["x"]
    [8]          5 6 7          "x" is padded with 1,
    [5 6 7]      8 1 1          in 2 of its 6 positions
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._core.advice.calls import dotted
from .._core.advice.findings import Findings
from .._core.convert import to_tensors
from .._core.dtypes import is_whole
from .._core.errors import Place
from .._core.ignoring import IGNORE, names_a_target
from .._core.nested import Path, children, leaves_with_paths, tensor_attributes
from ..containers import Padded

MOST_SHAPES = 5  # that are listed of a batch in which no padding was found

Fields = dict[Path, list[Tensor]]  # each field's value in each sample


@dataclass
class Padding:
    """Of one field, over all the batches that were measured."""

    values: set[float] = field(default_factory=set)
    sides: set[str] = field(default_factory=set)
    padded: int = 0  # positions
    total: int = 0
    may_be_target: bool = False


class PaddingCount:
    def __init__(self) -> None:
        self.by_name: dict[str, Padding] = {}
        self.shapes: list[str] = []  # of the first batch

    def add(self, fields: Fields, batch: Any) -> None:
        """Measure `batch`, which was made of samples that held `fields`."""
        shapes = []
        for path, leaf in _tensors_in(batch):
            data = leaf.data if isinstance(leaf, Padded) else leaf
            name = f'"{dotted(path)}" ' if _is_named(path) else ""
            shapes.append(f"{name}{list(data.shape)}")
            if isinstance(leaf, Padded):
                self._add_field(path, data, {path: leaf.unbind()})
            else:
                self._add_field(path, data, fields)
        self.shapes = self.shapes or shapes

    def _add_field(self, path: Path, data: Tensor, fields: Fields) -> None:
        for source in sorted(fields, key=lambda source: source != path):  # its namesake first
            if (match := _find_padding(data, fields[source])) is None:
                continue
            side, filler = match
            named = path if _is_named(path) or not _is_named(source) else source
            padding = self.by_name.setdefault(field_name(named), Padding())
            padding.total += data.numel()
            padding.padded += filler.numel()
            if filler.numel():
                padding.values.add(filler[0].item())
                padding.sides.add(side)
            holds_ids = is_whole(data.dtype) and data.dtype != torch.bool
            padding.may_be_target = holds_ids and names_a_target(named, data.dim() - 1)
            return

    def sentence(self) -> str:
        padded = {name: padding for name, padding in self.by_name.items() if padding.padded}
        if not padded:
            if not self.shapes:
                return ""
            shapes = self.shapes[:MOST_SHAPES]
            if len(self.shapes) > MOST_SHAPES:
                shapes.append(f"{len(self.shapes) - MOST_SHAPES} more")
            return f"The first holds {joined(shapes)}."
        parts = []
        for name, padding in padded.items():
            side = " on the left" if padding.sides == {"left"} else ""
            parts.append(f"{name}{side} with {_values(padding)}")
        share = sum(p.padded for p in padded.values()) / sum(p.total for p in padded.values())
        return f"Your collate pads {joined(parts)}; {share:.0%} of the positions are padding."

    def note_targets(self, found: Findings) -> None:
        for name, padding in self.by_name.items():
            if padding.may_be_target and any(value >= 0 for value in padding.values):
                found.remark(
                    f"Your collate pads {name} with {_values(padding)}. If it is a loss's target, "
                    f"the loss must leave those positions out. By default it ignores only {IGNORE}."
                )


def fields_of_samples(samples: list[Any]) -> Fields:
    """Copies of the arrays that all samples have, since a collate function may change them."""
    arrays = [dict(_arrays_in(sample, ())) for sample in samples]
    shared = [path for path in arrays[0] if all(path in others for others in arrays)]
    return {path: [own[path] for own in arrays] for path in shared}


def _arrays_in(value: Any, path: Path) -> Iterator[tuple[Path, Tensor]]:
    parts = children(value)
    if parts is None or isinstance(value, list):
        with contextlib.suppress(Exception):  # it is text, or a list of different things
            [tensor] = to_tensors([value], None, Place(), for_classes=True)
            if tensor.dim():
                yield path, tensor.detach().clone()
            return
    if parts is not None and not (path and isinstance(value, list)):
        for key, part in parts.items():
            yield from _arrays_in(part, (*path, key))


def _tensors_in(batch: Any) -> Iterator[tuple[Path, Tensor | Padded]]:
    for path, leaf in leaves_with_paths(batch):
        if isinstance(leaf, Tensor | Padded):
            yield path, leaf
        else:
            for name, tensor in tensor_attributes(leaf).items():
                yield (*path, name), tensor


def _find_padding(data: Tensor, samples: list[Tensor]) -> tuple[str, Tensor] | None:
    """The side and the padded values, if `data` holds just the samples and one value around."""
    if any(sample.dim() != data.dim() - 1 for sample in samples):
        return None
    for batch_dim in (0, 1):  # pad_sequence puts the batch second by default
        if data.size(batch_dim) != len(samples):
            continue
        for side in ("right", "left"):
            filler = _around_samples(list(data.unbind(batch_dim)), samples, side)
            if filler is not None and torch.equal(filler, filler[:1].expand_as(filler)):
                return side, filler
    return None


def _around_samples(rows: list[Tensor], samples: list[Tensor], side: str) -> Tensor | None:
    """What the rows hold besides one sample each, or None if a sample is in none of them."""
    fillers = []
    # Largest first, so that no sample takes the row of a longer one that starts like it.
    for sample in sorted(samples, key=Tensor.numel, reverse=True):
        region = _region(sample.shape, rows[0].shape, side)
        real = sample[_region(rows[0].shape, sample.shape, side)]  # it may have been truncated
        real = real.to(rows[0].dtype)
        place = next((i for i, row in enumerate(rows) if torch.equal(row[region], real)), None)
        if place is None:
            return None
        row = rows.pop(place)
        is_padding = torch.ones_like(row, dtype=torch.bool)
        is_padding[region] = False
        fillers.append(row[is_padding])
    return torch.cat(fillers)


def _region(inner: torch.Size, outer: torch.Size, side: str) -> tuple[slice, ...]:
    """Where something of size `inner` lies once it is padded on that side to `outer`."""
    if side == "right":
        return tuple(slice(0, size) for size in inner)
    return tuple(
        slice(max(width - size, 0), None) for size, width in zip(inner, outer, strict=True)
    )


def _is_named(path: Path) -> bool:
    return any(isinstance(key, str) for key in path)


def field_name(path: Path) -> str:
    if _is_named(path):
        return f'"{dotted(path)}"'
    return f"item {dotted(path)}" if path else "the samples"


def _values(padding: Padding) -> str:
    if len(padding.values) > 1:
        return "values that differ between batches"
    [value] = padding.values
    return f"{value:g}" if isinstance(value, float) else str(value)


def joined(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    return f"{', '.join(parts[:-1])} and {parts[-1]}"

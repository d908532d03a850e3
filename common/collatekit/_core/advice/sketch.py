"""A small summary of a sample, so that thousands can be compared without holding their data."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..convert import is_number_type, is_numeric, to_tensors
from ..errors import CollateError, Misfit, Place
from ..ignoring import ID_DTYPES, IGNORE, holds_ignore_index
from ..limits import check_nesting
from ..palettes import has_palette
from ..records import fields_of, is_namedtuple, is_number_series, record_kind

_IT = Place(name=lambda _: "it")


@dataclass(slots=True)
class Sketch:
    """`kind` is "numbers", "record", "list" (of anything but numbers), "empty" or "other"."""

    kind: str
    cls: type
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    largest: float = 0.0  # the largest finite magnitude
    parts: dict[Hashable, "Sketch"] = field(default_factory=dict)
    traits: tuple[str, ...] = ()

    def signature(self) -> Hashable:
        """Equal for samples that differ only in sizes and values."""
        if self.kind == "record" and self.cls not in (tuple, list):
            return self.cls, tuple((key, part.signature()) for key, part in self.parts.items())
        return (
            self.cls,
            self.dtype,
            len(self.shape),
            frozenset(p.signature() for p in self.parts.values()),
        )


def sketch_sample(sample: Any) -> Sketch:
    try:
        check_nesting(sample, _IT, 0)
    except CollateError:
        raise
    except Exception:  # a part can't be opened, which `_sketch` will meet too
        pass
    return _sketch(sample, is_sample=True)


def _sketch(value: Any, is_sample: bool = False) -> Sketch:
    try:
        return _open(value, is_sample)
    except CollateError:
        raise
    except Exception:  # another library's type, which only looks like a mapping or a tensor
        return Sketch("other", type(value))


def _open(value: Any, is_sample: bool) -> Sketch:
    cls = type(value)
    if isinstance(value, list | tuple) and not is_namedtuple(cls):
        return _sequence(value, is_sample)
    if record_kind(cls) and (is_sample or not is_number_series(value)):
        return Sketch("record", cls, parts={k: _sketch(v) for k, v in fields_of(value).items()})
    if is_numeric(value) and not getattr(value, "is_nested", False):
        return _numbers(value)
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
        try:
            return _numbers(value)
        except Misfit:  # ragged, or no numbers
            return _sequence(list(value), is_sample=False)
        except CollateError:
            pass
    return Sketch("other", cls)


def _sequence(value: Any, is_sample: bool) -> Sketch:
    cls, types = type(value), set(map(type, value))
    if not value:
        return Sketch("empty", cls, (0,))
    plain_numbers = all(map(is_number_type, types))
    # As in Collate: these are records, though a tuple of one kind of number may be a sequence.
    if (is_sample or isinstance(value, tuple)) and not (plain_numbers and len(types) == 1):
        kind = "record"
    else:
        kind = "list"
        if plain_numbers:
            return _numbers(value)
    if types == {str} and kind == "list":
        return Sketch(kind, cls, (len(value),), parts={0: Sketch("other", str)})
    return Sketch(kind, cls, (len(value),), parts=dict(enumerate(map(_sketch, value))))


def _numbers(value: Any) -> Sketch:
    traits = []
    try:
        [tensor] = to_tensors([value], None, _IT, for_classes=True)
    except CollateError:  # perhaps only too large for float32. Any other fault is raised again
        [tensor] = to_tensors([value], torch.float64, _IT, for_classes=True)
    if isinstance(value, np.ndarray) and value.dtype == object:
        traits.append("objects")
    if has_palette(value):
        traits.append("palette")
    if isinstance(value, Tensor) and value.requires_grad and not value.is_leaf:
        traits.append("in a graph")
    result = Sketch("numbers", type(value), tuple(tensor.shape), tensor.dtype)
    if not tensor.is_cpu:
        traits.append("not on the CPU")
    elif tensor.is_sparse:
        traits.append("sparse")
    elif tensor.numel() and not tensor.is_complex():
        numbers = tensor.detach() if tensor.is_floating_point() else tensor.to(torch.int64)
        low, high = (bound.item() for bound in numbers.aminmax())
        result.largest = max(abs(low), abs(high))
        if not result.largest < float("inf"):
            traits.append("not finite")
            result.largest = numbers.nan_to_num(0, 0, 0).abs().max().item()
        if low == IGNORE and tensor.dim() and holds_ignore_index(tensor):
            traits.append("ignored")
            if high == IGNORE:
                traits.append("all ignored")
        if tensor.dim() == 1 and tensor.dtype in ID_DTYPES:
            traits += _traits_of_ids(tensor)
    result.traits = tuple(traits)
    return result


def _traits_of_ids(ids: Tensor) -> list[str]:
    """What tells a set of ids from a sequence of tokens."""
    traits = []
    steps = ids.sort().values.diff()
    if (steps == 0).any():
        traits.append("repeats")
    if (steps > 1).any():
        traits.append("gaps")
    if (ids.diff() < 0).any():
        traits.append("unsorted")
    return traits

"""A small summary of a sample, so that thousands can be compared without holding their data."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.convert import NUMBERS, is_numeric, to_tensors
from .._core.errors import CollateError, Place
from .._core.records import fields_of, record_kind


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


def sketch(value: Any, is_sample: bool = False) -> Sketch:
    cls = type(value)
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):
        return _sequence(value, is_sample)
    if record_kind(cls):
        return Sketch("record", cls, parts={k: sketch(v) for k, v in fields_of(value).items()})
    if is_numeric(value) or (isinstance(value, np.ndarray) and value.dtype == object):
        try:
            return _numbers(value)
        except CollateError:
            if is_numeric(value):
                raise
    return Sketch("other", cls)


def _sequence(value: Any, is_sample: bool) -> Sketch:
    cls, types = type(value), set(map(type, value))
    if not value:
        return Sketch("empty", cls, (0,))
    plain_numbers = all(issubclass(t, NUMBERS) for t in types)
    # As in Collate: these are records, though a tuple of one kind of number may be a sequence.
    if (is_sample or isinstance(value, tuple)) and not (plain_numbers and len(types) == 1):
        kind = "record"
    else:
        kind = "list"
        if plain_numbers:
            return _numbers(value)
    if types == {str} and kind == "list":
        return Sketch(kind, cls, (len(value),), parts={0: Sketch("other", str)})
    return Sketch(kind, cls, (len(value),), parts=dict(enumerate(map(sketch, value))))


def _numbers(value: Any) -> Sketch:
    traits = []
    is_python = isinstance(value, list | tuple | float) and not isinstance(value, np.generic)
    try:
        [tensor] = to_tensors([value], None, Place(name=lambda _: "it"))
    except CollateError:  # perhaps only too large for float32
        [tensor] = to_tensors(
            [value], torch.float64 if is_python else None, Place(name=lambda _: "it")
        )
        if not isinstance(value, float) and float not in set(map(type, value)):
            raise
    if isinstance(value, np.ndarray) and value.dtype == object:
        traits.append("objects")
    if isinstance(value, Tensor) and value.requires_grad and not value.is_leaf:
        traits.append("in a graph")
    result = Sketch("numbers", type(value), tuple(tensor.shape), tensor.dtype)
    if not tensor.is_cpu:
        traits.append("not on the CPU")
    elif tensor.is_sparse:
        traits.append("sparse")
    elif tensor.is_floating_point() and tensor.numel():
        low, high = (bound.item() for bound in tensor.detach().aminmax())
        result.largest = max(abs(low), abs(high))
        if not result.largest < float("inf"):
            traits.append("not finite")
            result.largest = tensor.detach().nan_to_num(0, 0, 0).abs().max().item()
    elif tensor.dtype == torch.int64 and tensor.dim() and tensor.numel() and (tensor == -100).all():
        traits.append("all ignored")
    result.traits = tuple(traits)
    return result

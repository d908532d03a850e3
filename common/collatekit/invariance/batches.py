"""The batches that a check compares, made with the user's own collate function."""

import operator
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .._core.nested import children, map_data
from .._core.records import fields_of, rebuild
from ..containers import Packed, Padded, tight
from ..inference.inputs import CollateFn
from .matching import best_cut
from .sandbox import default_dtype
from .tracing import tensors_in

SIDES = "right", "left"


def in_float64(batch: Any) -> Any:
    return map_data(batch, lambda x: x.double() if x.is_floating_point() else x)


def shapes_of(batch: Any) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(batch)]


class Batches:
    """With `trim`, a sample alone loses any padding that a fixed size gave it."""

    def __init__(self, samples: list[Any], collate: CollateFn, trim: bool) -> None:
        self.samples, self._trim, self._dtype = samples, trim, torch.get_default_dtype()
        self._users_collate = collate
        self.alone = [self._collate([sample]) for sample in samples]
        self.alone = list(map(tight, self.alone)) if trim else self.alone
        self._sizes = [sum(shape.numel() for shape in shapes_of(batch)) for batch in self.alone]
        self.together, self.order = self.of(range(len(samples)))
        self.only_stacked = _only_stacked(self.together, self.alone)
        ragged = self._ragged(self.together, self.order)
        self.is_packed = any(x.numel() == sum(map(Tensor.numel, own)) for x, own in ragged[:1])
        exact = ([side for side in SIDES if _holds(x, own, side)] for x, own in ragged)
        self.sides = sorted({sides[0] for sides in exact if len(sides) == 1}) or list(SIDES)

    def of(self, indices: Iterable[int]) -> tuple[Any, list[int]]:
        """A batch of these samples, and their order in it, since a collate function may sort."""
        given = list(indices)
        batch = self._collate([self.samples[index] for index in given])
        by_size = [sorted(given, key=self._sizes.__getitem__, reverse=way) for way in (True, False)]
        for order in (given, *by_size):
            if any(_holds(x, own, side) for x, own in self._ragged(batch, order) for side in SIDES):
                return batch, order
        return batch, given

    @cached_property
    def less_and_more_padded(self) -> tuple[Any, Any, list[int]] | None:
        """A few samples padded to fit each other, the same to fit all, and which they are."""
        count, best, most_dims = len(self.samples), None, 0
        by_size = sorted(range(count), key=self._sizes.__getitem__)
        smaller = [by_size[:n] for n in (count - 1, count // 2) if n > 1]
        twice = [[index, index] for index in by_size]  # BatchNorm needs two
        for few in (*smaller, *twice) if self._trim and not self.is_packed else ():
            mixtures = few, few + by_size, few + by_size + few
            less, everyone, repeated = (
                self._collate([self.samples[i] for i in m]) for m in mixtures
            )
            less = tight(less)
            more = _first_rows(less, everyone, repeated)
            pairs = zip(tensors_in(more), tensors_in(less), strict=False)
            changed = [(x, y) for x, y in pairs if x.shape != y.shape]
            dims = sum(sum(map(operator.ne, x.shape, y.shape)) for x, y in changed)
            # If the collate function sorts, the first rows are other samples.
            if dims > most_dims and any(_holds(x, [y], side) for x, y in changed for side in SIDES):
                best, most_dims = (less, more, few), dims
        return best

    def _collate(self, samples: list[Any]) -> Any:
        with default_dtype(self._dtype):  # the user's own, also while the model runs in float64
            return self._users_collate(list(samples))

    def _ragged(self, batch: Any, order: list[int]) -> list[tuple[Tensor, list[Tensor]]]:
        """Each tensor of the batch whose size depends on the sample, beside the samples' own."""
        columns = zip(tensors_in(batch), *(tensors_in(self.alone[i]) for i in order), strict=False)
        return [(x, own) for x, *own in columns if len({part.shape for part in own}) > 1]


def _holds(batched: Tensor, own: list[Tensor], side: str) -> bool:
    cut = best_cut(batched, own, [side])
    return cut is not None and cut[0] == 0


def _only_stacked(together: Any, alone: Sequence[Any]) -> bool:
    """Whether the batch merely stacks samples of one shape, so that it has no padding or seams."""
    full, own = shapes_of(together), shapes_of(alone[0])
    if any(shapes_of(batch) != own for batch in alone):
        return False
    if len(full) != len(own):  # a list with an entry per sample
        return True
    changes = [
        [(a, b) for a, b in zip(x, y, strict=False) if a != b]
        for x, y in zip(own, full, strict=True)
    ]
    return all(change in ([], [(1, len(alone))]) for change in changes)


def _first_rows(few: Any, everyone: Any, repeated: Any) -> Any:
    """Cut `everyone` down to the samples in `few`. Only batch dims grow when a sample repeats."""
    if isinstance(everyone, Tensor):
        for dim in range(everyone.dim()):
            if everyone.shape[dim] != repeated.shape[dim]:
                everyone = everyone.narrow(dim, 0, few.shape[dim])
        return everyone.contiguous()
    if isinstance(everyone, Padded):
        return Padded(everyone.data[: len(few)], few.sizes, everyone.dims, everyone.side)
    if isinstance(everyone, Packed):
        return Packed(
            _first_rows(few.values, everyone.values, repeated.values), few.offsets, few.dim
        )
    if isinstance(everyone, list) and len(everyone) != len(repeated):
        return few
    if isinstance(everyone, PackedSequence):  # which has no padding to add to
        return few
    if children(everyone) is not None:
        columns = [fields_of(batch) for batch in (few, everyone, repeated)]
        return rebuild(everyone, {k: _first_rows(*(c[k] for c in columns)) for k in columns[1]})
    return few if everyone != repeated else everyone

"""Collate samples for `predict`, and find out each one's sizes in the batch."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._core.nested import data_of, leaves, map_data
from .._core.plain import bare
from .._core.records import Container
from ..collate import Collate
from ..containers import Packed, Padded, tight
from .trimming import Trimming, lengths_in

CollateFn = Callable[[list[Any]], Any]


class Batch:
    """Holds the `Padded` and `Packed` form, also of a batch that the model gets as bare tensors."""

    def __init__(self, collate: CollateFn, samples: list[Any], has_decoder: bool = False) -> None:
        self._lengths, self._has_decoder = lengths_in(samples), has_decoder
        # Each sample may be collated twice, and some collate functions pop its label.
        samples = [dict(sample) if type(sample) is dict else sample for sample in samples]
        # Settings, and not the collate itself: a worker sends this, and can't send a lambda.
        if type(collate) is Collate:
            self.fields, self._form = collate._with_containers(samples), collate._form
        else:
            self.fields, self._form = collate(samples), Collate._form

    def for_model(self) -> Any:
        return self._form(self.fields)

    def with_fields(self, fields: Any) -> "Batch":
        other = copy.copy(self)
        other.fields = fields
        return other

    def tight(self, also: Collection[Any] = (), at_least: int = 1) -> "Batch":
        """Without the padding that no sample needs, as a fixed size adds it."""
        return self.with_fields(tight(self.trimming().trimmed(also, at_least)))

    def trimming(self) -> Trimming:
        return Trimming(self.fields, self._lengths, self._has_decoder)

    def tensors(self) -> list[Tensor]:
        return data_of(bare(self.fields))

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return self.with_fields(map_data(self.fields, change))

    def sizes(self) -> tuple[int, ...]:
        """Every field's shape, end to end."""
        found: list[int] = []
        for field in leaves(bare(self.fields)):
            if isinstance(field, str):
                found.append(len(field))
            elif isinstance(field, np.ndarray):
                found.extend(field.shape)
            else:
                found.extend(size for x in data_of(field) if not x.is_nested for size in x.shape)
        return tuple(found)


class Batcher(NamedTuple):
    """A collate function, and whether the model's `labels` have a length of their own."""

    collate: CollateFn
    has_decoder: bool

    def __call__(self, samples: list[Any]) -> Batch:
        return Batch(self.collate, samples, self.has_decoder)

    def present(self, samples: list[Any]) -> list[int]:
        skips_none = getattr(self.collate, "skip_none", False)
        return [i for i, sample in enumerate(samples) if sample is not None or not skips_none]


class Group(NamedTuple):
    """Samples that go through the model together."""

    positions: list[int]  # among the samples that the sampler chose
    batch: Batch
    sizes: np.ndarray  # [B, K]: each sample's own size, in K dims of the input


def padded_together(batcher: Batcher, samples: list[Any]) -> list[Group]:
    positions = batcher.present(samples)
    if not positions:
        return []
    batch = batcher(samples)
    sizes = _sizes_in_containers(batch, len(positions))
    if sizes is None:
        alone = [batcher([samples[position]]).tight().sizes() for position in positions]
        columns = list(zip_longest(*alone, fillvalue=0))
        sizes = np.array(columns, np.int64).reshape(-1, len(positions)).T
    return [Group(positions, batch, sizes)]


def equal_sizes_together(batcher: Batcher, samples: list[Any]) -> list[Group]:
    by_sizes = defaultdict(list)
    for position in batcher.present(samples):
        by_sizes[batcher([samples[position]]).tight().sizes()].append(position)
    groups = []
    for sizes, positions in by_sizes.items():
        batch = batcher([samples[position] for position in positions])
        if len(positions) > 1:  # a lone sample loses its padding when it runs
            batch = batch.tight()
        groups.append(Group(positions, batch, np.array([sizes] * len(positions), np.int64)))
    return groups


def one_at_a_time(batcher: Batcher, samples: list[Any]) -> list[Group]:
    groups = []
    for position in batcher.present(samples):
        batch = batcher([samples[position]])
        groups.append(Group([position], batch, np.array([batch.tight().sizes()], np.int64)))
    return groups


def _sizes_in_containers(batch: Batch, count: int) -> np.ndarray | None:
    """[B, K], where the batch knows them. That is quicker than collating each sample alone."""
    columns = []
    for field in leaves(batch.fields):
        if isinstance(field, Padded) and len(field) == count:
            columns.append(field.sizes.cpu().numpy())
        elif isinstance(field, Packed) and len(field) == count and isinstance(field.values, Tensor):
            columns.append(field._host_lengths().numpy()[:, None])
        elif isinstance(field, Container):
            return None
    return np.concatenate(columns, axis=1) if columns else None

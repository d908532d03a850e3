"""A collated batch, and where each sample lies in it."""

from collections.abc import Callable, Hashable, Mapping
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .._core.plain import bare
from .._core.records import leaves, rebuild
from ..collate import Collate
from ..containers import Packed, Padded, tight
from .splitting import PACKED, Reading


class Batch:
    """Holds the `Padded` and `Packed` form, also of a batch that the model gets as bare tensors."""

    def __init__(self, collate: Callable[[list[Any]], Any], samples: list[Any]) -> None:
        self.present = list(range(len(samples)))
        if getattr(collate, "skip_none", False):
            self.present = [i for i, sample in enumerate(samples) if sample is not None]
        # Settings, and not the collate itself: a worker sends this, and can't send a lambda.
        if type(collate) is Collate:
            self._fields, self._form = collate._with_containers(samples), collate._form
        else:
            self._fields, self._form = collate(samples), Collate._form
        if padded := _by_attention_mask(self._fields):
            self._fields, self._form = padded, self._form._replace(plain=True)

    def for_model(self) -> Any:
        return self._form(self._fields)

    def tight(self) -> "Batch":
        self._fields = tight(self._fields)
        return self

    def elements(self) -> int:
        return sum(x.numel() for x in leaves(bare(self._fields)) if isinstance(x, Tensor))

    def readings(self) -> dict[Hashable, Reading]:
        found: dict[Hashable, Reading] = {}
        for field, x in enumerate(leaves(self._fields)):
            if isinstance(x, Packed):
                offsets = [0, *x._host_lengths().cumsum(0).tolist()]
                found[PACKED, field] = offsets[-1], tuple(pairwise(offsets))
            elif isinstance(x, Padded):
                for axis, sizes in zip(x._axes, x.sizes.T.tolist(), strict=True):
                    width, on_left = x.data.shape[axis], x.side == "left"
                    spans = ((width - size, width) if on_left else (0, size) for size in sizes)
                    found[field, axis] = width, tuple(spans)
        return found


def _by_attention_mask(batch: Any) -> Any:
    """A tokenizer's batch with each field of the mask's shape as a `Padded`, or else None."""
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    if not (isinstance(mask, Tensor) and mask.dim() == 2):
        return None
    if any(isinstance(field, Padded | Packed) for field in leaves(batch)):
        return None
    for side in ("right", "left"):
        layout = Padded(mask, mask.bool().sum(1, keepdim=True).cpu(), side=side)
        if torch.equal(layout.mask, mask.bool()):
            alike = [k for k, x in batch.items() if getattr(x, "shape", ())[:2] == mask.shape]
            return rebuild(batch, {**batch, **{k: layout.with_data(batch[k]) for k in alike}})
    return None

"""A summary of all that a model's modules hold, which shows whether any of it has changed."""

import numbers
from collections.abc import Iterable
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from .._core.restoring import CONTAINERS

# What can't change, so that its value says all about it.
CONSTANT = (numbers.Number, str, Enum, torch.dtype, torch.device, type(None))
_SCALARS = {bool, int, float, str, type(None)}


class AttributeSnapshot:
    """A model's tensors, and a key for all else that its modules hold. Read it in `untracked()`."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self.tensors: list[Tensor] = []
        self.settings: list[Any] = []
        self.objects: list[Any] = []  # kept, so that no other object gets the id of one
        self._places: dict[int, int] = {}
        self._read(map(vars, self.modules))

    def _read(self, values: Iterable[Any]) -> None:
        note = self.settings.append
        for value in values:
            if (kind := type(value)) in _SCALARS:  # first, since this runs at every step
                note(value)
            elif kind in CONTAINERS:
                if value:
                    note(len(value))
                    self._read(value.values() if isinstance(value, dict) else value)
            elif isinstance(value, Tensor):
                note(self._tensor(value))
            elif isinstance(value, nn.Module) or not isinstance(value, CONSTANT):
                note(id(value))
                self.objects.append(value)
            else:
                note(value)

    def _tensor(self, x: Tensor) -> Any:
        place = self._places.setdefault(id(x), len(self.tensors))
        if place == len(self.tensors):
            self.tensors.append(x)
        return place, x.shape, x.dtype, x.device, x.requires_grad, x.is_contiguous()

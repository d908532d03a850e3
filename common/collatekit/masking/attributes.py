"""A snapshot of everything that a model's modules hold, which shows whether any of it has changed.

A compiled graph has settings such as `dropout.p` built in, and a module that runs alone must not
keep state. Both are checked by comparing snapshots:

    >>> model = nn.Dropout(0.1)
    >>> before = AttributeSnapshot(model)
    >>> model.p = 0.5
    >>> AttributeSnapshot(model).settings == before.settings
    False
"""

import numbers
from collections.abc import Hashable, Iterable
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from .._core.restoring import CONTAINERS

# Types whose instances can't change, so that the value says all about one.
CONSTANT = (numbers.Number, str, Enum, torch.dtype, torch.device, type(None))
_SCALARS = {bool, int, float, str, type(None)}


class AttributeSnapshot:
    """Take it inside `untracked()`, since a module may hold a `Ragged`.

    Attributes:
        tensors: The parameters, buffers and other tensors, each of them once.
        settings: A flat list to compare. It has the value of each constant, the length of each
            container, the shape and dtype of each tensor, and the id of any other object.
        objects: Those other objects, kept alive so that no new object gets the id of one.
    """

    def __init__(self, model: nn.Module) -> None:
        self.modules = list(model.modules())
        self.tensors: list[Tensor] = []
        self.settings: list[Hashable] = []
        self.objects: list[object] = []
        self._tensor_index: dict[int, int] = {}  # from a tensor's id to its place in `tensors`
        self._add(vars(module) for module in self.modules)

    def _add(self, values: Iterable[Any]) -> None:
        # A compiled model runs this at every step, so the commonest cases come first.
        settings = self.settings
        for value in values:
            kind = type(value)
            if kind in _SCALARS:
                settings.append(value)
            elif kind in CONTAINERS:
                if value:  # most are the empty tables of hooks
                    settings.append(len(value))
                    self._add(value.values() if isinstance(value, dict) else value)
            elif isinstance(value, Tensor):
                settings.append(self._add_tensor(value))
            elif isinstance(value, nn.Module) or not isinstance(value, CONSTANT):
                settings.append(id(value))
                self.objects.append(value)
            else:
                settings.append(value)

    def _add_tensor(self, x: Tensor) -> Hashable:
        """List `x`, and describe all but its values. The index shows which tensors are tied."""
        index = self._tensor_index.setdefault(id(x), len(self.tensors))
        if index == len(self.tensors):
            self.tensors.append(x)
        return index, x.shape, x.dtype, x.device, x.requires_grad, x.is_contiguous()

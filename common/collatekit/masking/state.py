"""What a forward pass depends on: its tensors are a graph's inputs, and the rest is its key."""

import numbers
from collections.abc import Iterable
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from .._core.nested import leaves, mapped
from .._core.restoring import CONTAINERS
from ..containers import Padded
from .table import Call
from .tape import Untraceable
from .torch_private import has_hooks

# What can't change, so that its value says all about it.
CONSTANT = (numbers.Number, str, Enum, torch.dtype, torch.device, type(None))
_SCALARS = {bool, int, float, str, type(None)}


class Attributes:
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


class State(Attributes):
    """The same for a whole call: with its arguments, and torch's modes."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__(model)
        self.batches = [x for x in leaves(call) if type(x) is Padded]
        self.device = self.batches[0].data.device
        self.has_hooks = has_hooks(self.modules)
        arguments = repr(mapped(call, self._argument))
        self.key = (arguments, self.has_hooks, *_modes(self.device.type), *self.settings)

    def _argument(self, value: Any) -> Any:
        if type(value) is Padded:
            return repr((self._tensor(value.data), value.dims))
        if isinstance(value, Tensor):
            return repr(self._tensor(value))
        if not isinstance(value, CONSTANT):
            raise Untraceable(f"it is given a {type(value).__name__}, which is no tensor or number")
        return value

    def sizes(self) -> list[tuple[int, ...]]:
        """For each padded dim of each argument."""
        return [tuple(column) for batch in self.batches for column in batch.sizes.T.tolist()]

    def swapped(self, x: Any, tensors: list[Tensor]) -> Any:
        """What stands in for `x`, if `tensors` stand in for this state's own."""
        return tensors[self._places[id(x)]] if id(x) in self._places else x


def _modes(device: str) -> tuple[Any, ...]:
    casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    dtypes = casts and torch.get_autocast_dtype(device), torch.get_default_dtype()
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *dtypes

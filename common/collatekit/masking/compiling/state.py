"""What a forward pass depends on: its tensors are a graph's inputs, and the rest is its key."""

from typing import Any

import torch
from torch import Tensor, nn

from ..._core.nested import leaves, mapped
from ...containers import Padded
from ..attributes import CONSTANT, AttributeSnapshot
from ..symbolic_sizes import Untraceable
from ..table import Call
from ..torch_private import has_hooks


class State(AttributeSnapshot):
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

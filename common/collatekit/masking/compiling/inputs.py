"""Split what a forward pass depends on into a graph's inputs, and a key for the rest.

Tensors are inputs, so their values may differ from call to call. All else is built into the graph,
so it goes into the key that the graph is cached under. For `model(batch, scale=2)`:

    inputs   the parameters, the buffers, batch.data, and the batch's real sizes
    key      their shapes and dtypes, scale=2, each module's attributes, autocast and grad mode
"""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.nested import leaves, mapped
from ...containers import Padded
from ..attributes import CONSTANT, AttributeSnapshot
from ..symbolic_sizes import Untraceable
from ..table import Call
from ..torch_private import has_hooks


class CallInputs(AttributeSnapshot):
    """A snapshot of the model, whose `tensors` go on with those of the call's arguments."""

    def __init__(self, model: nn.Module, call: Call) -> None:
        super().__init__(model)
        self.batches = [x for x in leaves(call) if type(x) is Padded]
        self.device = self.batches[0].data.device
        self.has_hooks = has_hooks(self.modules)
        arguments = repr(mapped(call, self._add_argument))
        self.key = (arguments, self.has_hooks, *_torch_modes(self.device.type), *self.settings)

    def _add_argument(self, value: Any) -> Any:
        """List the argument's tensor, and return its part of the key."""
        if type(value) is Padded:
            return repr((self._add_tensor(value.data), value.dims))
        if isinstance(value, Tensor):
            return repr(self._add_tensor(value))
        if not isinstance(value, CONSTANT):
            raise Untraceable(f"it is given a {type(value).__name__}, which is no tensor or number")
        return value

    def sizes(self) -> list[tuple[int, ...]]:
        """The samples' real sizes, for each padded dim of each argument."""
        return [tuple(sizes) for batch in self.batches for sizes in batch.sizes.T.tolist()]

    def substitute(self, value: Any, stand_ins: list[Tensor]) -> Any:
        """`stand_ins[i]` if `value` is `self.tensors[i]`, and otherwise `value` itself."""
        index = self._tensor_index.get(id(value))
        return value if index is None else stand_ins[index]


def _torch_modes(device_type: str) -> tuple[Hashable, ...]:
    autocast_dtype = None
    if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
        autocast_dtype = torch.get_autocast_dtype(device_type)
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        autocast_dtype,
        torch.get_default_dtype(),
    )

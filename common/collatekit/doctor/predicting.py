"""A script that only predicts has no loss to start from. So follow what its models return."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._core.nested import data_of
from ..leaks.precision import tensors_among


class Predictions(TorchFunctionMode):
    """What the models returned, and the last things that the script made of it, as by pooling."""

    def __init__(self) -> None:
        super().__init__()
        self.clear()

    def clear(self) -> None:
        self.model_calls = 0
        self._returned: list[Tensor] = []
        self._derived: dict[int, Tensor] = {}  # by id, since == on tensors gives no bool
        self._used: set[int] = set()

    def add(self, output: Any) -> None:
        self.model_calls += 1
        self._returned += data_of(output)
        self._derived |= {id(x): x for x in data_of(output)}

    def tensors(self) -> list[Tensor]:
        returned = set(map(id, self._returned))
        last = [x for key, x in self._derived.items() if key not in self._used | returned]
        return self._returned + last

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs = {id(x) for x in tensors_among([args, *kwargs.values()])} & self._derived.keys()
        made = {id(x): x for x in tensors_among(result) if id(x) not in inputs}
        if inputs and made:
            self._used |= inputs
            self._derived |= made
        return result

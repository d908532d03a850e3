"""A script that only predicts has no loss to start from. So follow what its models return."""

from collections import Counter
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._core.nested import data_of
from ..leaks.precision import tensors_among


class Predictions(TorchFunctionMode):
    """What the models returned, and the last things that the script made of it, as by pooling."""

    def __init__(self) -> None:
        super().__init__()
        self.clear()

    def clear(self) -> None:
        self.calls: Counter[nn.Module] = Counter()
        self._returned: list[Tensor] = []
        self._derived: dict[int, Tensor] = {}  # by id, since == on tensors gives no bool
        self._used: set[int] = set()

    def add(self, module: nn.Module, output: Any) -> None:
        self.calls[module] += 1
        results = data_of(output)
        self._derived |= {id(x): x for x in results}
        if isinstance(module, nn.RNNBase):  # it returns its last state whether that is used or not
            self._used |= set(map(id, results))
        else:
            self._returned += results

    def tensors(self) -> list[Tensor]:
        returned = set(map(id, self._returned))
        last = [x for key, x in self._derived.items() if key not in self._used | returned]
        return self._returned + last

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs = {id(x) for x in tensors_among([args, *kwargs.values()])} & self._derived.keys()
        made = {id(x): x for x in tensors_among(result) if id(x) not in inputs}
        # A batch's loss stays one, even if it is repeated for each sample, as Trainer does.
        is_from_loss = all(self._derived[key].numel() == 1 for key in inputs)
        if is_from_loss:
            made = {key: x for key, x in made.items() if x.numel() == 1}
        if inputs and made:
            self._used |= inputs
            self._derived |= made
        return result

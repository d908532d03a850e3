"""One call of a module that runs alone, taken apart by sample."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._core.nested import data_of, leaves, mapped
from ..._core.restoring import keeping_random_state
from ..axes import batch_dim
from ..dispatch import is_batch_norm_in_training, untracked
from ..extent import BatchSize, Extent
from ..plain_arguments import Reading, rows_of
from ..samples import sample_count, samples_of
from ..table import Call, Func, UnsupportedOperation
from ..tensor import Ragged
from ..trials import copied_arguments, trial_run
from ..views import check_fresh


class _NoBatchStatistics(TorchFunctionMode):
    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_batch_norm_in_training(func, kwargs):
            raise UnsupportedOperation("BatchNorm in training would see one sample at a time")
        return func(*args, **(kwargs or {}))


class SplitCall:
    """`learned` keeps what trials have shown about the module, so that they happen once."""

    def __init__(self, module: nn.Module, forward: Func, learned: dict[Any, Any], call: Call):
        self.module, self.forward, self.learned, self.call = module, forward, learned, call
        tracked = [x for x in leaves(call) if isinstance(x, Ragged | Extent)]
        self.tensors = list({id(x): x for x in tracked if isinstance(x, Ragged)}.values())
        self.axes = [axis for x in self.tensors for axis in x.axes]
        self.reading: Reading = {}  # of the plain arguments
        with untracked(), ExitStack() as modes:
            if torch.is_inference_mode_enabled():  # its own tensors don't count the writes to them
                modes.enter_context(torch.inference_mode(False))
                modes.enter_context(torch.no_grad())
            self.count, self.own = sample_count(tracked), {}
            for x in self.tensors:
                check_fresh(x)
                self.own[id(x)] = [sample.clone() for sample in samples_of(x, self.count)]

    def arguments(
        self,
        index: int,
        reading: Reading | None = None,
        rows: int = 1,
        change: Func = lambda x, own: own,
    ) -> Call:
        """That sample's call, in a batch of `rows`. Each tracked value is `change(it, its own)`."""

        def own(x: Any) -> Any:
            if type(x) is BatchSize:
                return rows
            if type(x) is Extent:
                return change(x, x.alone(divisors_too=False).values[index])
            return change(x, self.own[id(x)][index]) if isinstance(x, Ragged) else x

        reading = self.reading if reading is None else reading
        return mapped(rows_of(self.call, reading, [index] * rows), own)

    def by_size(self) -> list[int]:
        """The samples' indices, from the smallest to the largest."""
        return sorted(range(self.count), key=lambda i: sum(x[i].numel() for x in self.own.values()))

    def batch_of(self, index: int, reading: Reading, shifts: list[int]) -> Call:
        """A batch with no padding: that sample in each row, with its values rolled by `shifts`."""

        def stacked(x: Any, own: Any) -> Any:
            if not isinstance(own, Tensor) or (dim := batch_dim(x.axes)) is None:
                return own
            return torch.cat([own.roll(shift) for shift in shifts], dim)

        return self.arguments(index, reading, len(shifts), stacked)

    def run(self, call: Call) -> Any:
        with _NoBatchStatistics():
            return self.forward(*call[0], **call[1])

    def trial(self, *calls: Call, in_eval: bool = False) -> list[Any] | None:
        """The outputs of the last of `calls`, or None if the module can't take them."""
        with trial_run(self.module, calls[0]):
            for module in self.module.modules() if in_eval else ():
                module.training = False  # not eval(), which may be overridden to merge weights
            try:
                for call in calls:
                    with keeping_random_state(data_of(call)):
                        output = self.run(copied_arguments(call))
            except Exception:  # if the real call fails too, it will say why
                return None
        return leaves(output)

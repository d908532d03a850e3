"""One call of a module that runs alone, taken apart by sample.

For `module(x, labels, length, 0.5)` on samples with the lengths 5 and 2:

                       x           labels        length         0.5
    the call           [2, 5, D]   [2]           Extent[5, 2]   0.5
    sample_call(0)     [1, 5, D]   labels[0:1]   5              0.5
    sample_call(1)     [1, 2, D]   labels[1:2]   2              0.5

`x` and `length` are *tracked*: they know their samples. `labels` is plain, and is split only if
`batch_dims` lists it.
"""

from collections.abc import Callable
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
from ..plain_arguments import BatchDims, select_rows
from ..samples import sample_count, samples_of
from ..table import Call, Func, UnsupportedOperation
from ..tensor import Ragged
from ..trials import copied_arguments, trial_run
from ..views import check_fresh

# Takes a tracked argument and one sample's part of it, and gives what to pass in that part's place.
Transform = Callable[[Any, Any], Any]


class SplitCall:
    """The arguments of each sample, and ways to run the module on them.

    Attributes:
        learned: What trials have shown about the module. It outlasts the call, so they run once.
        tensors: The `Ragged` arguments, each of them once.
        axes: The axes of all those tensors.
        samples: By the id of such a tensor, an unpadded copy of each of its samples.
        batch_dims: The plain arguments that have a row for each sample.
    """

    def __init__(
        self, module: nn.Module, forward: Func, learned: dict[Any, Any], call: Call
    ) -> None:
        self.module = module
        self.forward = forward
        self.learned = learned
        self.call = call
        tracked = [x for x in leaves(call) if isinstance(x, Ragged | Extent)]
        tensors_by_id = {id(x): x for x in tracked if isinstance(x, Ragged)}
        self.tensors = list(tensors_by_id.values())
        self.axes = [axis for x in self.tensors for axis in x.axes]
        self.batch_dims: BatchDims = {}
        with untracked():
            self.batch_size = sample_count(tracked)
            self.samples = {id(x): _copied_samples(x, self.batch_size) for x in self.tensors}

    def sample_call(
        self,
        index: int,
        batch_dims: BatchDims | None = None,
        rows: int = 1,
        transform: Transform = lambda tracked, part: part,
    ) -> Call:
        """The call for the sample at `index`.

        Trials vary it. They split the plain arguments by other `batch_dims`, repeat the sample's
        row in those `rows` times, or `transform` its part of each tracked argument.
        """

        def part_of(value: Any) -> Any:
            if type(value) is BatchSize:
                return rows
            if type(value) is Extent:
                return transform(value, value.alone(divisors_too=False).values[index])
            if isinstance(value, Ragged):
                return transform(value, self.samples[id(value)][index])
            return value

        if batch_dims is None:
            batch_dims = self.batch_dims
        return mapped(select_rows(self.call, batch_dims, [index] * rows), part_of)

    def unpadded_batch_call(self, index: int, batch_dims: BatchDims, shifts: list[int]) -> Call:
        """A batch with one row for each of the `shifts`: that sample, its values rolled so far."""

        def stacked(tracked: Any, part: Any) -> Any:
            if not isinstance(part, Tensor):
                return part
            dim = batch_dim(tracked.axes)
            if dim is None:
                return part
            return torch.cat([part.roll(shift) for shift in shifts], dim)

        return self.sample_call(index, batch_dims, rows=len(shifts), transform=stacked)

    def indices_by_size(self) -> list[int]:
        """The samples' indices, from the smallest sample to the largest."""

        def size(index: int) -> int:
            return sum(samples[index].numel() for samples in self.samples.values())

        return sorted(range(self.batch_size), key=size)

    def run(self, call: Call) -> Any:
        args, kwargs = call
        with _RefuseBatchNorm():
            return self.forward(*args, **kwargs)

    def trial(self, *calls: Call, in_eval: bool = False) -> list[Any] | None:
        """Run the `calls` in turn. Give the leaves of the last output, or None if one fails."""
        with trial_run(self.module, calls[0]):
            if in_eval:
                for module in self.module.modules():
                    module.training = False  # not eval(), which may be overridden to merge weights
            for call in calls:
                with keeping_random_state(data_of(call)):
                    copied = copied_arguments(call)
                    try:
                        output = self.run(copied)
                    except Exception:
                        # A trial of the user's module, which may fail in any way on made-up
                        # arguments. If the real call fails too, it will say why.
                        return None
        return leaves(output)


def _copied_samples(x: Ragged, batch_size: int) -> list[Tensor]:
    """Copies that count the writes to them, which a tensor made in inference mode doesn't."""
    with ExitStack() as modes:
        if torch.is_inference_mode_enabled():
            modes.enter_context(torch.inference_mode(False))
            modes.enter_context(torch.no_grad())
        check_fresh(x)
        return [sample.clone() for sample in samples_of(x, batch_size)]


class _RefuseBatchNorm(TorchFunctionMode):
    def __torch_function__(self, func: Func, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_batch_norm_in_training(func, kwargs):
            raise UnsupportedOperation("BatchNorm in training would see one sample at a time")
        return func(*args, **(kwargs or {}))

"""Call a module once for each sample, and refuse where that isn't what each would get alone.

The samples take turns in one module, so whatever it keeps would reach the next sample:

    def forward(self, x):
        output, self.state = self.rnn(x, self.state)    # refused

Each sample also gets its own copy of the arguments. So a change to an argument is refused where
the module's caller could miss it.
"""

from enum import Enum
from typing import Any

from torch import Tensor, nn

from ..._core.nested import leaves
from ..._core.restoring import keeping_random_state
from ..dispatch import untracked
from ..extent import Extent
from ..forward_pass import current_pass
from ..table import Call, Func, UnsupportedOperation
from ..tensor import Ragged
from ..torch_private import write_count
from ..totals import FLOWS_BACK, has_total
from ..trials import same_outputs
from ..views import as_view_of, note_write
from .finding_batch_dims import find_batch_dims
from .joining_outputs import join_outputs
from .split_call import SplitCall

KEEPS_STATE = "a module that runs alone keeps state, which would flow from one sample to another"


def run_alone(
    module: nn.Module, forward: Func, learned: dict[Any, Any], call: Call, is_root: bool
) -> Any:
    """`forward` on each sample of `call`, with the outputs joined as a batch.

    `learned` keeps the results of trials between calls. `is_root` says that `module` is the whole
    model, so that its output goes to the user and not to another module.
    """
    if not any(isinstance(x, Ragged | Extent) for x in leaves(call)):
        args, kwargs = call
        return forward(*args, **kwargs)
    shared = mutable_objects(call)
    if shared:
        raise UnsupportedOperation(f"the samples would share one {type(shared[0]).__name__}")

    split = SplitCall(module, forward, learned, call)
    split.batch_dims = find_batch_dims(split)
    _refuse_state(split)
    outputs = _run_samples(split, is_root)
    if has_total(leaves([call, outputs]), current_pass()):
        raise UnsupportedOperation(f"it {FLOWS_BACK}")
    _note_writes_to_arguments(split)
    return join_outputs(split, outputs, is_root)


def mutable_objects(call: Call) -> list[Any]:
    """The arguments that a module could change, and that can't be copied, such as a cache."""
    values = [x for x in leaves(call) if not isinstance(x, Tensor | int | str | Enum)]
    return [x for x in values if hasattr(x, "__dict__") and not callable(x)]


def _refuse_state(split: SplitCall) -> None:
    """The smallest sample, in which a state fades least, must give the same after another."""
    key = ("keeps no state", split.module.training)
    if split.batch_size == 1 or key in split.learned:
        return
    indices = split.indices_by_size()
    smallest = split.sample_call(indices[0])
    other = split.sample_call(indices[1])
    on_its_own = split.trial(smallest)
    after_the_other = split.trial(other, smallest)
    if on_its_own is None or after_the_other is None:
        return
    if not same_outputs(on_its_own, after_the_other):
        raise UnsupportedOperation(KEEPS_STATE)
    split.learned[key] = True


def _run_samples(split: SplitCall, is_root: bool) -> list[Any]:
    indices = range(split.batch_size)
    order = current_pass().trial_order
    if order is None:
        return [_run_sample(split, index, is_root) for index in indices]

    # This pass is a trial, which is compared with one in the other order.
    outputs = []
    for index in indices[::order]:
        with keeping_random_state(split.tensors):  # so that only state tells the orders apart
            outputs.append(_run_sample(split, index, is_root))
    return outputs[::order]


def _run_sample(split: SplitCall, index: int, is_root: bool) -> Any:
    call = split.sample_call(index)
    args, kwargs = call
    containers = [x for x in (*args, *kwargs.values()) if isinstance(x, dict | list)]
    contents_before = [leaves(container) for container in containers]
    try:
        output = split.run(call)
    except UnsupportedOperation:  # which is a RuntimeError too
        raise
    except (RuntimeError, IndexError, ValueError) as error:
        raise UnsupportedOperation(f"sample {index} fails alone: {error}") from error

    # The containers are the sample's own copies, so the caller sees one only if it is returned.
    for container, before in zip(containers, contents_before, strict=True):
        is_changed = [id(x) for x in leaves(container)] != [id(x) for x in before]
        if is_changed and container is not output and not is_root:
            raise UnsupportedOperation(f"it changes a {type(container).__name__} that it is given")
    return output


def _note_writes_to_arguments(split: SplitCall) -> None:
    """An in-place write went to the samples' copies, so the caller's tensor is now stale."""
    with untracked():
        for x in split.tensors:
            samples = split.samples[id(x)]
            if any(write_count(sample) for sample in samples):
                # A new storage stands for the copies. A sample's own may be part of the output.
                note_write(as_view_of(x, samples[0].clone()))

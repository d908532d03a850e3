"""`alone=`: run chosen modules one sample at a time, unpadded, inside a batched model."""

from enum import Enum
from typing import Any

from torch import Tensor, nn

from ..._core.nested import leaves, mapped
from ..._core.restoring import keeping_random_state
from ..dispatch import untracked
from ..extent import Extent
from ..forward_pass import current_pass
from ..table import Call, Func, UnsupportedOperation
from ..tensor import Ragged
from ..torch_private import write_count
from ..totals import FLOWS_BACK, Mixed, kind_of
from ..trials import same_outputs
from ..views import as_view_of, note_write
from .joining_outputs import rejoined
from .reading_arguments import find_reading
from .split_call import SplitCall

KEEPS_STATE = "a module that runs alone keeps state, which would flow from one sample to another"


def run_alone(
    module: nn.Module, forward: Func, learned: dict[Any, Any], call: Call, is_root: bool
) -> Any:
    if not any(isinstance(x, Ragged | Extent) for x in leaves(call)):
        return forward(*call[0], **call[1])
    if shared := mutable_objects(call):
        raise UnsupportedOperation(f"the samples would share one {type(shared[0]).__name__}")
    split = SplitCall(module, forward, learned, call)
    split.reading = find_reading(split)
    _check_for_state(split)

    outputs = _run_each(split, is_root)
    if kind_of(leaves([call, outputs]), current_pass()) in (Mixed.COUNT, Mixed.TOTAL):
        raise UnsupportedOperation(f"it {FLOWS_BACK}")
    with untracked():
        for x in split.tensors:  # each sample got a copy, where alone it has the tensor itself
            if any(map(write_count, split.own[id(x)])):
                note_write(as_view_of(x, split.own[id(x)][0].clone()))

    columns = list(zip(*map(leaves, outputs), strict=False))
    if {len(leaves(output)) for output in outputs} != {len(columns)}:
        raise UnsupportedOperation("the samples' outputs differ in their structure")
    joined = iter([rejoined(split, place, column, is_root) for place, column in enumerate(columns)])
    return mapped(outputs[0], lambda _: next(joined))


def mutable_objects(call: Call) -> list[Any]:
    """The arguments that a module could change, and that can't be copied, such as a cache."""
    values = [x for x in leaves(call) if not isinstance(x, Tensor | int | str | Enum)]
    return [x for x in values if hasattr(x, "__dict__") and not callable(x)]


def _check_for_state(split: SplitCall) -> None:
    """The smallest sample, in which a state has least time to fade, must not feel another."""
    key = "keeps no state", split.module.training
    if split.count == 1 or key in split.learned:
        return
    smallest, other = map(split.arguments, split.by_size()[:2])
    on_its_own, after_the_other = split.trial(smallest), split.trial(other, smallest)
    if on_its_own is None or after_the_other is None:
        return
    if not same_outputs(on_its_own, after_the_other):
        raise UnsupportedOperation(KEEPS_STATE)
    split.learned[key] = True


def _run_each(split: SplitCall, is_root: bool) -> list[Any]:
    if (step := current_pass().trial_order) is None:
        return [_run_one(split, index, is_root) for index in range(split.count)]
    outputs = []
    for index in range(split.count)[::step]:
        with keeping_random_state(split.tensors):  # so that only state tells the orders apart
            outputs.append(_run_one(split, index, is_root))
    return outputs[::step]


def _run_one(split: SplitCall, index: int, is_root: bool) -> Any:
    call = split.arguments(index)
    given = [(x, leaves(x)) for x in (*call[0], *call[1].values()) if isinstance(x, dict | list)]
    try:
        output = split.run(call)
    except UnsupportedOperation:
        raise
    except (RuntimeError, IndexError, ValueError) as error:
        raise UnsupportedOperation(f"sample {index} fails alone: {error}") from error
    for container, before in given:  # the sample's own copy, of which the caller sees nothing
        is_changed = list(map(id, leaves(container))) != list(map(id, before))
        if is_changed and container is not output and not is_root:
            raise UnsupportedOperation(f"it changes a {type(container).__name__} that it is given")
    return output

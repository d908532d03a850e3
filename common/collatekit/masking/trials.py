"""Run a model to find something out about it, and leave it as it was."""

import copy
import random
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._core.records import leaves, mapped
from ..containers import Padded
from .dispatch import untracked
from .table import REFUSALS, Call

# A trial swaps a model's attributes and puts them back, so two at once would mix them up.
_ONE_TRIAL_AT_A_TIME = threading.RLock()


@contextmanager
def on_trial(model: nn.Module, call: Call, gradients: bool = False) -> Iterator[None]:
    """What runs inside leaves no trace in the model's attributes, random numbers or refusals."""
    with _ONE_TRIAL_AT_A_TIME, ExitStack() as stack:
        stack.enter_context(same_random_numbers(leaves(call)))
        stack.callback(REFUSALS.reset, REFUSALS.set([]))
        for module in model.modules():
            stack.enter_context(_copied_attributes(module))
        stack.enter_context(torch.set_grad_enabled(gradients))
        yield


@contextmanager
def _copied_attributes(module: nn.Module) -> Iterator[None]:
    def attributes() -> dict[str, Any]:  # `forward` belongs to intercepting.py
        return {name: value for name, value in list(vars(module).items()) if name != "forward"}

    before = attributes()
    with untracked():
        vars(module).update({name: _copy(value) for name, value in before.items()})
    try:
        yield
    finally:
        for name in attributes().keys() - before.keys():
            del vars(module)[name]
        vars(module).update(before)


def _copy(value: Any) -> Any:
    """Containers, buffers and other plain tensors are copied. Parameters and objects are not."""
    if type(value) is Tensor:
        return value.clone()
    if type(value) not in (dict, OrderedDict, defaultdict, list, deque, set):
        return value
    own: Any = copy.copy(value)
    if not isinstance(value, set):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            own[key] = _copy(part)
    return own


def copied_arguments(call: Call) -> Call:
    """For a model that writes to them."""
    with untracked():
        return mapped(call, _copy)


@contextmanager
def same_random_numbers(values: Iterable[Any]) -> Iterator[None]:
    """Afterwards, the generators are where they were, also those of the devices of `values`."""
    tensors = [x.data if type(x) is Padded else x for x in values]
    devices = {x.device for x in tensors if isinstance(x, Tensor) and not (x.is_cpu or x.is_meta)}
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([], device_type="cpu"))
        for device in devices:
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield


def same_outputs(first: Any, second: Any, digits: float = 0.75) -> bool:
    """Whether the tensors in two outputs agree in that share of their dtype's digits.

    The default is for two runs on the same shapes, which differ only if a GPU adds in any order.
    """
    a, b = ([x.data if type(x) is Padded else x for x in leaves(side)] for side in (first, second))
    pairs = [(x, y) for x, y in zip(a, b, strict=False) if isinstance(x, Tensor)]
    return len(a) == len(b) and all(
        isinstance(y, Tensor) and _is_close(x, y, digits) for x, y in pairs
    )


def _is_close(x: Tensor, y: Tensor, digits: float) -> bool:
    if x.shape != y.shape or x.dtype != y.dtype:
        return False
    if x.is_meta or x.numel() == 0:
        return True
    if not (x.is_floating_point() or x.is_complex()):
        return torch.equal(x, y)
    tolerance = torch.finfo(x.dtype).eps ** digits
    scale = float(x.detach().abs().nan_to_num(0, 0).max())
    return torch.allclose(x, y, rtol=0, atol=tolerance * scale, equal_nan=True)

"""Run a model to find something out about it, and leave it as it was."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._core.nested import data_of, mapped
from .._core.restoring import CONTAINERS, keeping_attributes, keeping_random_state
from .dispatch import untracked
from .table import REFUSALS, Call

# A trial swaps a model's attributes and puts them back, so two at once would mix them up.
_ONE_TRIAL_AT_A_TIME = threading.RLock()


@contextmanager
def trial_run(model: nn.Module, call: Call, gradients: bool = False) -> Iterator[None]:
    """What runs inside leaves no trace in the model's attributes, random numbers or refusals."""
    with _ONE_TRIAL_AT_A_TIME, ExitStack() as stack:
        stack.enter_context(keeping_random_state(data_of(call)))
        stack.callback(REFUSALS.reset, REFUSALS.set([]))
        with untracked():
            stack.enter_context(keeping_attributes(model, _copy))
        stack.enter_context(torch.set_grad_enabled(gradients))
        yield


def _copy(value: Any) -> Any:
    """Buffers and other plain tensors are copied. Parameters and objects are not."""
    if type(value) is Tensor:
        return value.clone()
    return value.copy() if type(value) in CONTAINERS else value


def copied_arguments(call: Call) -> Call:
    """For a model that writes to them."""
    with untracked():
        return mapped(call, _copy)


def same_outputs(first: Any, second: Any, digits: float = 0.75) -> bool:
    """Whether the tensors in two outputs agree in that share of their dtype's digits.

    The default is for two runs on the same shapes, which differ only if a GPU adds in any order.
    """
    a, b = data_of(first), data_of(second)
    return len(a) == len(b) and all(_is_close(x, y, digits) for x, y in zip(a, b, strict=True))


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

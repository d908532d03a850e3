"""Run a model to find something out about it, and leave it as it was.

Some questions only a run can answer, such as whether a module keeps state, or whether an `alone=`
gets past a refusal. The user must not notice such a *trial* afterwards:

    >>> norm, x = nn.BatchNorm1d(2), torch.randn(4, 2)
    >>> with trial_run(norm, ((x,), {})):
    ...     output = norm(x)
    >>> norm.num_batches_tracked
    tensor(0)
"""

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
    """What runs inside leaves no trace in the model's attributes, random numbers or refusals.

    The tensors in `call` show which devices' random generators to put back.
    """
    with _ONE_TRIAL_AT_A_TIME, ExitStack() as stack:
        stack.enter_context(keeping_random_state(data_of(call)))
        token = REFUSALS.set([])
        stack.callback(REFUSALS.reset, token)
        with untracked():
            stack.enter_context(keeping_attributes(model, _copy))
        stack.enter_context(torch.set_grad_enabled(gradients))
        yield


def copied_arguments(call: Call) -> Call:
    """A copy of the call's plain tensors and containers, for a model that writes to them."""
    with untracked():
        return mapped(call, _copy)


def _copy(value: Any) -> Any:
    """Buffers, other plain tensors and containers are copied. Parameters and objects are not."""
    if type(value) is Tensor:
        return value.clone()
    if type(value) in CONTAINERS:
        return value.copy()
    return value


def same_outputs(first: Any, second: Any, digits: float = 0.75) -> bool:
    """Whether the tensors in two outputs agree in that share of their dtype's digits.

    The default is for two runs on the same shapes, which differ only if a GPU adds in any order.
    """
    first_tensors = data_of(first)
    second_tensors = data_of(second)
    if len(first_tensors) != len(second_tensors):
        return False
    return all(_is_close(x, y, digits) for x, y in zip(first_tensors, second_tensors, strict=True))


def _is_close(x: Tensor, y: Tensor, digits: float) -> bool:
    if x.shape != y.shape or x.dtype != y.dtype:
        return False
    if x.is_meta or x.numel() == 0:
        return True
    if not (x.is_floating_point() or x.is_complex()):
        return torch.equal(x, y)
    tolerance = torch.finfo(x.dtype).eps ** digits
    largest_finite = float(x.detach().abs().nan_to_num(nan=0, posinf=0).max())
    return torch.allclose(x, y, rtol=0, atol=tolerance * largest_finite, equal_nan=True)

"""Run a model to find something out about it, and then put everything back as it was."""

import pickle
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .torch_private import unwrapped

CONTAINERS = {dict, OrderedDict, defaultdict, list, tuple, deque, set}


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode, without gradients. Afterwards each module has the mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        model.train(modes[model])
        for module, mode in modes.items():  # such as a BatchNorm that was frozen by hand
            module.training = mode


@contextmanager
def keeping_attributes(
    model: nn.Module, replace: Callable[[Tensor], Tensor] = lambda x: x
) -> Iterator[None]:
    """Afterwards the modules' attributes are back, and so is what their `CONTAINERS` held.

    That covers modes, parameters and buffers. Inside, `replace(tensor)` stands in for each tensor,
    and may be a copy that takes any writes. The inside of other objects isn't put back.
    """
    stand_ins: dict[int, Any] = {}  # by id, so that what is shared stays shared

    def kept(value: Any, skipped: Collection[str] = ()) -> Any:
        if type(value) is tuple:
            return tuple(map(kept, value))
        if isinstance(value, Tensor) and id(value) not in stand_ins:
            stand_ins[id(value)] = replace(value)
        elif type(value) in CONTAINERS and id(value) not in stand_ins:
            stand_ins[id(value)], before = value, value.copy()
            stack.callback(_refill, value, before, skipped)
            for key, part in before.items() if isinstance(before, dict) else enumerate(before):
                if not isinstance(value, set) and (stand_in := kept(part)) is not part:
                    value[key] = stand_in
        return stand_ins.get(id(value), value)

    with ExitStack() as stack:
        # `masked` doesn't list its model as a module, and other threads may need its `forward`s.
        for module in [*model.modules(), *map(unwrapped, model.modules())]:
            kept(vars(module), skipped=["forward"])
        yield


def _refill(container: Any, before: Any, skipped: Collection[str]) -> None:
    if isinstance(container, dict):  # key by key, as another thread may be reading it
        for key in container.keys() - before.keys() - set(skipped):
            del container[key]
        container.update({key: part for key, part in before.items() if key not in skipped})
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(before)


def _accelerators_of(tensors: Iterable[Tensor]) -> list[torch.device]:
    devices = {x.device for x in tensors}
    return sorted((device for device in devices if device.type not in ("cpu", "meta")), key=str)


def random_states(tensors: Iterable[Tensor]) -> bytes:
    """The states that `keeping_random_state` puts back, in a form that compares with ==."""
    own = [torch.get_device_module(d).get_rng_state(d).tolist() for d in _accelerators_of(tensors)]
    states = torch.get_rng_state().tolist(), own, random.getstate(), np.random.get_state()
    return pickle.dumps(states)


@contextmanager
def keeping_random_state(tensors: Iterable[Tensor] = ()) -> Iterator[None]:
    """Put the generators of Python, NumPy and torch back, also on the devices of `tensors`."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([], device_type="cpu"))
        for device in _accelerators_of(tensors):
            stack.enter_context(torch.random.fork_rng([device], device_type=device.type))
        yield

"""Run a model once, and record what goes into and comes out of each of its modules."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from .._core.records import children
from ..containers import Packed, Padded
from ..masking.table import untracked

Key = tuple[str, int, str, int]  # the module's name, which call of it, "in" or "out", which tensor


@dataclass
class Seen:
    value: Tensor
    blame: str  # the module that was running when the value was made
    used: bool  # whether the output depends on it, as far as autograd can tell


@dataclass
class Trace:
    output: Any
    seen: dict[Key, Seen]  # in the order of events
    calls: Counter[str]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, PackedSequence):
        yield pad_packed_sequence(value)[0]
    elif isinstance(value, Padded | Packed):
        yield from tensors_in(value.data if isinstance(value, Padded) else value.values)
    else:
        for child in children(value):
            yield from tensors_in(child)


def trace(model: nn.Module, run: Callable[[], Any]) -> Trace:
    seen: dict[Key, Seen] = {}
    calls, running, handles = Counter[str](), [""], []

    def record(name: str, direction: str, parts: Any) -> None:
        pairs = [(part, x) for part in parts for x in tensors_in(part)]
        for index, (part, x) in enumerate(pairs):
            # Ids and masks may rightly differ from a sample's own, so only floats are compared.
            with untracked():
                if not x.is_floating_point() or x.layout != torch.strided or x.is_nested:
                    continue
                entry = Seen(x.detach().cpu().clone(), running[-1], used=not x.requires_grad)
                source = part.data if isinstance(part, PackedSequence) else x
                if source.requires_grad and not source.is_leaf:
                    source.register_hook(lambda grad, entry=entry: _mark(entry, grad))
            seen[name, calls[name], direction, index] = entry

    def watch(name: str, module: nn.Module) -> None:
        def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
            calls[name] += 1
            record(name, "in", [*args, *kwargs.values()])
            running.append(name)

        def leave(_: nn.Module, args: Any, output: Any) -> None:
            record(name, "out", output if type(output) in (tuple, list) else [output])
            running.pop()

        handles.append(module.register_forward_pre_hook(enter, with_kwargs=True))
        handles.append(module.register_forward_hook(leave))

    try:
        for name, module in model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                watch(name, module)
        return Trace(run(), seen, calls)
    finally:
        for handle in handles:
            handle.remove()


def _mark(entry: Seen, grad: Tensor | None) -> None:
    entry.used = entry.used or (grad is not None and bool(grad.any()))

"""Run a model once, and record what goes into and comes out of each of its modules."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence
from torch.overrides import TorchFunctionMode

from .._core.nested import data_of, leaves

Key = tuple[str, int, str, int]  # the module's name, which call of it, "in" or "out", which tensor

_DECISIONS = {"argmax", "argmin", "argsort", "max", "min", "topk", "sort", "gt", "ge", "lt", "le"}


def untracked() -> AbstractContextManager[None]:
    """Inside, the tensors of a `masked` model act as plain ones. It doesn't load `masking`."""
    dispatch = sys.modules.get(f"{__package__.rpartition('.')[0]}.masking.dispatch")
    return dispatch.untracked() if dispatch else nullcontext()


class Seen:
    def __init__(self, x: Tensor, source: Tensor, blame: str) -> None:
        self.value = x.detach().cpu().clone()
        self.blame = blame  # the module that was running when the value was made
        self.has_gradient = source.requires_grad and not source.is_leaf
        self._source, self._maker = source, source.grad_fn
        self._used = torch.zeros((), dtype=torch.bool)
        if self.has_gradient:
            source.register_hook(self._mark)

    def _mark(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            used = gradient.cpu() != 0
            self._used = used if used.shape == self.value.shape else used.any()

    def used(self, after_backward: bool) -> Tensor:
        """Where the output depends on the value, as far as autograd can tell."""
        # A write in place may take the hook out of the graph.
        overwritten = self._source.grad_fn is not self._maker and not self._used.any()
        unknown = not (after_backward and self.has_gradient) or overwritten
        return (self._used | unknown).expand(self.value.shape)


@dataclass
class Trace:
    output: Any = None
    seen: dict[Key, Seen] = field(default_factory=dict)  # in the order of events
    calls: Counter[str] = field(default_factory=Counter)
    loss_at: int = sys.maxsize  # how much had been seen when a loss function was first called
    decided_from: list[Tensor] = field(default_factory=list)  # scores that became whole numbers
    pure_float64: bool = True


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Its data, with a `PackedSequence` in padded form, where each sample has a place."""
    for leaf in leaves(value):
        if isinstance(leaf, PackedSequence):
            yield pad_packed_sequence(leaf)[0]
        else:
            yield from data_of(leaf)


class _Recorder(TorchFunctionMode):
    def __init__(self, mixes: bool) -> None:
        super().__init__()
        self.trace, self.running, self.mixes = Trace(), [""], mixes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, trace = getattr(func, "__name__", ""), kwargs or {}, self.trace
        if func is F.batch_norm and not self.mixes and kwargs.get("training"):
            # With no running statistics it uses the batch's in evaluation too, by design.
            ones = torch.ones(int(args[0].shape[1]), dtype=args[0].dtype, device=args[0].device)
            args, kwargs = (args[0], 0 * ones, ones), kwargs | {"training": False}
        if name.endswith("_loss") or "cross_entropy" in name or name == "kl_div":
            trace.calls[name] += 1
            self.record(name, "in", args[:1])
            trace.loss_at = min(trace.loss_at, len(trace.seen))
        result = func(*args, **kwargs)
        with untracked():
            last = result[-1] if isinstance(result, tuple) and result else result
            if isinstance(last, Tensor) and last.is_floating_point():
                trace.pure_float64 &= last.dtype == torch.float64
            elif name.strip("_") in _DECISIONS and args and args[0].is_floating_point():
                trace.decided_from.append(args[0].as_subclass(Tensor))
        return result

    def record(self, name: str, direction: str, parts: Any) -> None:
        pairs = [(part, x) for part in parts for x in tensors_in(part)]
        with untracked():
            for index, (part, x) in enumerate(pairs):
                # Ids and masks may rightly differ from a sample's own, so only floats are compared.
                if x.is_floating_point() and x.layout == torch.strided and not x.is_nested:
                    source = part.data if isinstance(part, PackedSequence) else x
                    key = name, self.trace.calls[name], direction, index
                    self.trace.seen[key] = Seen(x, source, self.running[-1])

    def watch(self, name: str, module: nn.Module, hooks: ExitStack) -> None:
        def enter(_: nn.Module, args: Any, kwargs: Any) -> None:
            self.trace.calls[name] += 1
            self.record(name, "in", [*args, *kwargs.values()])
            self.running.append(name)

        def leave(_: nn.Module, args: Any, output: Any) -> None:
            self.record(name, "out", output if type(output) in (tuple, list) else [output])
            self.running.pop()

        hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
        hooks.enter_context(module.register_forward_hook(leave))


def trace(model: nn.Module, run: Callable[[], Any], mixes: bool) -> Trace:
    """Unless it `mixes`, BatchNorm is kept from using the batch's statistics."""
    recorder = _Recorder(mixes)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, torch.jit.ScriptModule):
                recorder.trace.pure_float64 = False  # it can't be watched
            elif name:
                recorder.watch(name, module, hooks)
        with recorder:
            recorder.trace.output = run()
    return recorder.trace

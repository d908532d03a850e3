"""`compile=True`: one compiled graph for each padded shape and mode, made when it is first met."""

import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from .._core.records import mapped
from ..containers import Padded, tight
from .alone import Call
from .boundary import on_the_right, padded
from .dispatch import untracked
from .state import State
from .table import Func, UnsupportedOperation
from .tape import Untraceable
from .tracing import Graph, Slot, trace

MOST_GRAPHS = 64


class Compiler:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options: dict[str, Any] = {"dynamic": False, **options}
        self.graphs: dict[Any, Graph | None] = {}  # None for a key that isn't tried again
        self.untraceable: set[tuple[bool, bool]] = set()
        self.has_warned = False

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Compiler, (self.options,)  # a copy of the model makes its own graphs

    def __call__(self, model: nn.Module, call: Call, run: Func, uncompiled: Func) -> Any:
        """`run` is the engine on tracked arguments, and `uncompiled` the whole way without it."""
        mode, state = (model.training, torch.is_grad_enabled()), None
        if mode in self.untraceable:
            return uncompiled(call)
        try:
            with untracked():
                aligned = mapped(call, lambda x: on_the_right(x) if type(x) is Padded else x)
                state = State(model, aligned)
            graph = self._graph(run, model, aligned, state)
            if graph is None or (values := graph.tape.replay(state.sizes())) is None:
                raise UnsupportedOperation("this batch's sizes take another way than the graph")
        except UnsupportedOperation as error:
            reason, is_lasting = str(error), isinstance(error, Untraceable)
        else:
            return _run(graph, state, values)

        output = uncompiled(call)  # first, since a batch that it refuses says nothing of the model
        if is_lasting:
            self.untraceable.add(mode)
        elif state and len(self.graphs) < MOST_GRAPHS:
            self.graphs.setdefault(state.key, None)
        if not self.has_warned:
            self.has_warned = True
            message = f"masked(compile=True) runs {type(model).__name__} uncompiled: {reason}."
            warnings.warn(message, stacklevel=2)
        return output

    def _graph(self, run: Func, model: nn.Module, call: Call, state: State) -> Graph | None:
        if state.has_hooks:
            raise UnsupportedOperation("it has hooks, which a graph wouldn't call")
        if state.key in self.graphs:
            return self.graphs[state.key]
        if len(self.graphs) >= MOST_GRAPHS:
            raise UnsupportedOperation(
                f"it has met {MOST_GRAPHS} shapes or settings, and each needs its own graph. For "
                "fewer shapes, use BucketBatchSampler(shapes=8) and Pad(shapes=sampler.shapes)"
            )
        graph = self.graphs[state.key] = trace(run, model, call, state)
        graph.function = torch.compile(graph.function, **self.options)
        return graph


def _run(graph: Graph, state: State, values: Any) -> Any:
    device = state.device.type
    can_cast = torch.amp.is_autocast_available(device)
    with torch.autocast(device, enabled=False) if can_cast else nullcontext():  # it has its casts
        results = graph.function(*graph.tape.tensors(values), *state.tensors)

    def result(slot: Any) -> Any:
        if type(slot) is not Slot:
            return slot
        return tight(padded(results[slot.index], {d: values[c] for d, c in slot.sizes.items()}))

    return mapped(graph.output, result)

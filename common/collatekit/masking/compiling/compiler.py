"""`compile=True`: one compiled graph for each padded shape and mode, made when it is first met."""

import threading
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch

from ..._core.nested import mapped
from ...containers import Padded, tight
from ..boundary import on_side, padded
from ..dispatch import untracked
from ..running import Runner
from ..symbolic_sizes import Untraceable
from ..table import Call, Func, UnsupportedOperation
from ..trials import copied_arguments, trial_run
from .state import State
from .surroundings import Surroundings, executed_code
from .tracing import Graph, Slot, trace

MOST_GRAPHS = 64


class Compiler:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options: dict[str, Any] = {"dynamic": False, **options}
        self.graphs: dict[Any, list[tuple[Surroundings, Graph]]] = {}  # by `State.key`
        self.count = 0  # of the graphs, and of the keys that are given up
        self.untraceable: set[tuple[bool, bool]] = set()
        self.has_warned = False
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Compiler, (self.options,)  # a copy of the model makes its own graphs

    def __call__(self, runner: Runner, call: Call, uncompiled: Func) -> Any:
        """`uncompiled(runner, call)` is the way to fall back on."""
        with self.lock:  # a trace swaps the model's tensors for copies, which no one else may see
            return self._call(runner, call, uncompiled)

    def _call(self, runner: Runner, call: Call, uncompiled: Func) -> Any:
        model = runner.model
        mode, state = (model.training, torch.is_grad_enabled()), None
        if mode in self.untraceable:
            return uncompiled(runner, call)
        try:
            with untracked():
                aligned = mapped(call, lambda x: on_side(x, "right") if type(x) is Padded else x)
                state = State(model, aligned)
            graph = self._graph(runner, aligned, state)
            if graph is None or (values := graph.recorder.replay(state.sizes())) is None:
                raise UnsupportedOperation("this batch's sizes take another way than the graph")
        except UnsupportedOperation as error:
            reason, is_lasting = str(error), isinstance(error, Untraceable)
        else:
            return _run(graph, state, values)

        # This comes first, since a batch that it refuses says nothing of the model.
        output = uncompiled(runner, call)
        if is_lasting:
            self.untraceable.add(mode)
        elif state and state.key not in self.graphs and self.count < MOST_GRAPHS:
            self.graphs[state.key] = []  # which isn't tried again
            self.count += 1
        if not self.has_warned:
            self.has_warned = True
            message = f"masked(compile=True) runs {type(model).__name__} uncompiled: {reason}."
            warnings.warn(message, stacklevel=2)
        return output

    def _graph(self, runner: Runner, call: Call, state: State) -> Graph | None:
        if state.has_hooks:
            raise UnsupportedOperation("it has hooks, which a graph wouldn't call")
        if (known := self.graphs.get(state.key)) == []:
            return None
        for surroundings, graph in reversed(known or []):
            if not surroundings.change():
                return graph
        if self.count >= MOST_GRAPHS:
            raise UnsupportedOperation(
                f"it has met {MOST_GRAPHS} shapes or settings, and each needs its own graph. For "
                "fewer shapes, use BucketBatchSampler(shapes=8) and Pad(shapes=sampler.shapes)"
            )
        surroundings = _surroundings(runner, call)
        graph = trace(runner.run_tracked, runner.model, call, state)
        if name := surroundings.change():
            raise Untraceable(f"it changes {name} as it runs")
        graph.function = torch.compile(graph.function, **self.options)
        self.graphs.setdefault(state.key, []).append((surroundings, graph))
        self.count += 1
        return graph


def _surroundings(runner: Runner, call: Call) -> Surroundings:
    """From a pass that isn't traced, which also fills the caches that the model makes lazily."""
    with trial_run(runner.model, call, torch.is_grad_enabled()), executed_code() as executed:
        runner.run(copied_arguments(call))
    return Surroundings(runner.model, executed)


def _run(graph: Graph, state: State, values: Any) -> Any:
    device = state.device.type
    can_cast = torch.amp.is_autocast_available(device)
    with torch.autocast(device, enabled=False) if can_cast else nullcontext():  # it has its casts
        results = graph.function(*graph.recorder.tensors(values), *state.tensors)

    def result(slot: Any) -> Any:
        if type(slot) is not Slot:
            return slot
        return tight(padded(results[slot.index], {d: values[c] for d, c in slot.sizes.items()}))

    return mapped(graph.output, result)

"""Keep one compiled graph for each padded shape and mode, made when it is first needed.

    the call                                  what happens
    [8, 64] with lengths from 9 to 64         it is traced and compiled
    [8, 64] with other lengths                the same graph runs
    [8, 96], or the same after model.eval()   a second graph is traced and compiled

A call that no graph can serve runs uncompiled, and the first such call gives a warning.
"""

import threading
import warnings
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..._core.nested import mapped
from ...containers import Padded, tight
from ..boundary import on_side, padded
from ..dispatch import untracked
from ..running import Runner
from ..symbolic_sizes import RealSizes, Untraceable
from ..table import Call, UnsupportedOperation
from ..trials import copied_arguments, trial_run
from .guards import Guards, record_executed_code
from .inputs import CallInputs
from .tracing import Graph, OutputSlot, trace

MOST_GRAPHS = 64
_DOES_NOT_FIT = "this batch's sizes take another way than the graph"

RunUncompiled = Callable[[Runner, Call], Any]


class Compiler:
    """The graphs of one masked model. `options` are those of `torch.compile`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options: dict[str, Any] = {"dynamic": False, **options}
        self.graphs: dict[Hashable, list[tuple[Guards, Graph]]] = {}  # by `CallInputs.key`
        # Neither of these is tried again. A mode is (model.training, whether gradients are on).
        self.failed_keys: set[Hashable] = set()
        self.untraceable_modes: set[tuple[bool, bool]] = set()
        self.has_warned = False
        self.lock = threading.RLock()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return Compiler, (self.options,)  # a copy of the model makes its own graphs

    def __call__(self, runner: Runner, call: Call, uncompiled: RunUncompiled) -> Any:
        """The model's output for `call`, from a graph or else from `uncompiled(runner, call)`."""
        with self.lock:  # a trace swaps the model's tensors for copies, which no one else may see
            return self._run(runner, call, uncompiled)

    def _run(self, runner: Runner, call: Call, uncompiled: RunUncompiled) -> Any:
        mode = (runner.model.training, torch.is_grad_enabled())
        if mode in self.untraceable_modes:
            return uncompiled(runner, call)

        inputs = None
        try:
            with untracked():
                right_padded = mapped(call, _pad_on_the_right)
                inputs = CallInputs(runner.model, right_padded)
            graph = self._find_or_compile(runner, right_padded, inputs)
            real_sizes = graph.recorder.replay(inputs.sizes())
            if real_sizes is None:
                raise UnsupportedOperation(_DOES_NOT_FIT)
        except UnsupportedOperation as refusal:
            reason = str(refusal)
            is_untraceable = isinstance(refusal, Untraceable)
        else:
            return _run_graph(graph, inputs, real_sizes)

        # If this raises too, the batch is at fault, and the model mustn't be given up.
        output = uncompiled(runner, call)
        if is_untraceable:
            self.untraceable_modes.add(mode)
        elif inputs is not None and inputs.key not in self.graphs and not self._is_full():
            self.failed_keys.add(inputs.key)
        if not self.has_warned:
            self.has_warned = True
            name = type(runner.model).__name__
            warnings.warn(f"masked(compile=True) runs {name} uncompiled: {reason}.", stacklevel=2)
        return output

    def _is_full(self) -> bool:
        graph_count = sum(len(graphs) for graphs in self.graphs.values())
        return graph_count + len(self.failed_keys) >= MOST_GRAPHS

    def _find_or_compile(self, runner: Runner, call: Call, inputs: CallInputs) -> Graph:
        if inputs.has_hooks:
            raise UnsupportedOperation("it has hooks, which a graph wouldn't call")
        for guards, graph in reversed(self.graphs.get(inputs.key, [])):
            if guards.first_change() is None:
                return graph
        if inputs.key in self.failed_keys:
            raise UnsupportedOperation(_DOES_NOT_FIT)
        if self._is_full():
            raise UnsupportedOperation(
                f"it has met {MOST_GRAPHS} shapes or settings, and each needs its own graph. For "
                "fewer shapes, use BucketBatchSampler(shapes=8) and Pad(shapes=sampler.shapes)"
            )

        guards = _make_guards(runner, call)
        graph = trace(runner.run_tracked, runner.model, call, inputs)
        changed = guards.first_change()
        if changed is not None:
            raise Untraceable(f"it changes {changed} as it runs")
        graph.function = torch.compile(graph.function, **self.options)
        self.graphs.setdefault(inputs.key, []).append((guards, graph))
        return graph


def _pad_on_the_right(value: Any) -> Any:
    return on_side(value, "right") if type(value) is Padded else value


def _make_guards(runner: Runner, call: Call) -> Guards:
    """Run the model once to see which code it runs. That also fills the caches it makes lazily."""
    gradients = torch.is_grad_enabled()
    with trial_run(runner.model, call, gradients), record_executed_code() as executed:
        runner.run(copied_arguments(call))
    return Guards(runner.model, executed)


def _run_graph(graph: Graph, inputs: CallInputs, real_sizes: RealSizes) -> Any:
    with _without_autocast(inputs.device):  # the graph has its casts built in
        results = graph.function(*graph.recorder.graph_inputs(real_sizes), *inputs.tensors)

    def fill(slot: Any) -> Any:
        if type(slot) is not OutputSlot:
            return slot
        sizes = {dim: real_sizes[size] for dim, size in slot.sizes.items()}
        return tight(padded(results[slot.index], sizes))

    return mapped(graph.output, fill)


def _without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    if torch.amp.is_autocast_available(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()

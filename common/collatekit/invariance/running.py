"""Run the model on one batch, under the recorder that the doctor uses too."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._core.nested import data_of, map_data
from ..batch import to_device
from ..cure import Evidence
from ..inference.calling import Forward, explaining_moved_lengths
from ..leaks import Recorder, Trace
from ..leaks.blame import NEGLIGIBLE
from .batches import Batches, reseed
from .outputs import leaves_of, tensors_of
from .sandbox import default_dtype

# Relative, for models that can't run in float64.
_ROUNDING = {torch.float32: 2e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
_EXPORTS = {Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__float__}


class Caller(nn.Module):
    """Calls the user's `forward`. That may call the model's parts, which so keep their names."""

    def __init__(self, model: nn.Module, call: Forward) -> None:
        super().__init__()
        self.model, self.call = model, call

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.named_modules(*args, **kwargs)

    def forward(self, batch: Any) -> Any:
        with explaining_moved_lengths():
            return self.call(self.model, batch)


class _Exports(TorchFunctionMode):
    """Collects the tensors whose values leave torch, as for a list of words or a Python float."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXPORTS:
            self.tensors.append(args[0])
        return func(*args, **kwargs or {})


@dataclass
class Run:
    output: Any
    trace: Trace
    next_draws: tuple[float, float]  # equal after runs that drew equally from Python and NumPy


@dataclass
class Runner:
    caller: Caller
    batches: Batches
    in_float64: bool
    evidence: Evidence | None = None  # of the last comparison, for a trial of `masked`

    def tolerance(self) -> float:
        if self.in_float64:
            return NEGLIGIBLE
        dtypes = {p.dtype for p in self.caller.parameters()} or {torch.float32}
        return max(_ROUNDING.get(dtype, NEGLIGIBLE) for dtype in dtypes)

    def references(self, copies: int = 1) -> dict[int, Run]:
        """Each sample without padding, by its index, and the smallest first."""
        runs: dict[int, Run] = {}
        for index in self.batches.by_size():
            runs[index] = self.alone(index, [run.trace for run in runs.values()], copies)
        return runs

    def alone(self, index: int, earlier: Sequence[Trace] = (), copies: int = 1) -> Run:
        batch = self.batches.alone(index, copies)
        return self._recorded(
            batch, Recorder(earlier, caller=self.caller), copies, share=1 / copies
        )

    def together(self, order: list[int], references: Sequence[Trace]) -> Run:
        batch = self.batches.of(order)
        recorder = Recorder(references, is_mixed=True, caller=self.caller)
        return self._recorded(batch, recorder, len(order), share=1)

    @contextmanager
    def outputs_with_graphs(self) -> Iterator[list[Any]]:
        """Of each sample alone, and last of the batch. Backward passes work inside the block."""
        indices = range(len(self.batches.samples))
        batches = [*map(self.batches.alone, indices), self.batches.of(indices)]
        batches = [self._prepared(batch) for batch in batches]
        recorder, outputs = Recorder(), []
        with self._recording(recorder), recorder.paused():
            for batch in batches:
                reseed()
                outputs.append(self.caller(batch))
            yield outputs

    def _recorded(self, batch: Any, recorder: Recorder, samples: int, share: float) -> Run:
        batch = self._prepared(batch)
        self.caller.model.zero_grad()
        with self._recording(recorder):
            with _Exports() as exports:
                output = self.caller(batch)
            trace = recorder.finish(_results(output, exports.tensors), samples, share)
        return Run(output, trace, (random.random(), np.random.random()))

    def _prepared(self, batch: Any) -> Any:
        if (parameter := next(self.caller.parameters(), None)) is not None:
            batch = to_device(batch, parameter.device)
        return map_data(batch, _widened) if self.in_float64 else batch

    @contextmanager
    def _recording(self, recorder: Recorder) -> Iterator[None]:
        dtype = torch.float64 if self.in_float64 else torch.get_default_dtype()
        with default_dtype(dtype), recorder.recording(widens=self.in_float64):
            yield


def _widened(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


def _results(output: Any, exported: list[Tensor]) -> list[Tensor]:
    """The output's tensors. Its numbers and texts may come from any tensor that left torch."""
    leaves = [leaf for _, leaf in leaves_of(output)]
    results = data_of(leaves)
    if not all(data_of(leaf) for leaf in leaves):
        results += exported
    for leaf in leaves:
        if isinstance(leaf, np.ndarray):  # NumPy may have computed it from those
            results += tensors_of(leaf)
    return results

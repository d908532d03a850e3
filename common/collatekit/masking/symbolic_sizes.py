"""Sizes while a model is traced: what is computed from them is recorded, and redone for each batch.

A `SymbolicSize` stands for one number per sample, in batches that are yet to come. To answer the
engine's questions, it carries made-up samples. Each answer that the graph relies on is recorded as
well, and a batch for which one doesn't hold doesn't use the graph.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from functools import cached_property
from itertools import repeat
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._core.devices import send
from .table import Func, UnsupportedOperation

RECORDER: ContextVar["SizeRecorder | None"] = ContextVar("recorder", default=None)
DEVICES_WITHOUT_FLOAT64 = {"mps"}

Numbers = tuple[Any, ...]
Values = dict["SymbolicSize", Numbers]


class Untraceable(UnsupportedOperation):
    """No one graph can stand for this call, whatever the sizes."""


class SymbolicSize:
    """`examples` fit the padded shape. `far` are far larger, and tell formulas apart."""

    def __init__(
        self, recorder: "SizeRecorder", count: int, examples: Numbers, far: Numbers
    ) -> None:
        self.recorder, self.count, self.examples, self.far = recorder, count, examples, far

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, sample: Any) -> NoReturn:
        raise Untraceable("runs one sample at a time")

    def is_always(self, value: Any) -> bool:
        """A no needs no check later: it leads to the way that suits any sizes, or to a refusal."""
        if holds := set(self.examples) == {value}:
            self.require(lambda number: number == value)
        return holds

    def require(self, condition: Func) -> None:
        self.recorder.conditions.append((condition, self))

    @cached_property
    def uniform(self) -> bool:
        """Not if the examples agree by chance. But a dim of width 1 has no room for padding."""
        first = self.examples[0]
        return (first == 1 or set(self.far) == {first}) and self.is_always(first)

    @cached_property
    def widest(self) -> Any:
        widest = max(self.examples)
        self.require(lambda number: number <= widest)
        return widest

    @cached_property
    def tensor(self) -> Tensor:
        """[B], as a part of one of the graph's inputs."""
        dtype = self.recorder.dtypes[isinstance(self.examples[0], float)]
        start = sum(map(len, self.recorder.read[dtype]))
        self.recorder.read[dtype].append(self)
        return self.recorder.stand_ins[dtype].narrow(0, start, self.count)


class SizeRecorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.dtypes = torch.int64, _widest_float(device)  # of the graph's inputs that hold sizes
        self.inputs: list[SymbolicSize] = []
        self.steps: list[tuple[SymbolicSize, Func, Sequence[Any]]] = []
        self.conditions: list[tuple[Func, SymbolicSize]] = []
        self.read: dict[torch.dtype, list[SymbolicSize]] = {dtype: [] for dtype in self.dtypes}
        # How much the graph will read isn't known yet, and the values don't matter to the tracer.
        self.stand_ins = {
            d: torch.ones(1, dtype=d, device=device).expand(2**30) for d in self.dtypes
        }
        self._known: dict[Any, SymbolicSize] = {}

    def start(self, count: int, examples: Numbers, far: Numbers) -> SymbolicSize:
        """The sizes in one padded dim of an argument."""
        self.inputs.append(column := self._column(count, examples, far))
        width = examples[0]
        column.require(lambda size: 0 < size <= width)
        return column

    def record(self, function: Func, operands: Sequence[Any]) -> SymbolicSize:
        count = next(x.count for x in operands if type(x) is SymbolicSize)
        examples = map(
            function, *(x.examples if type(x) is SymbolicSize else repeat(x) for x in operands)
        )
        far = map(function, *(x.far if type(x) is SymbolicSize else repeat(x) for x in operands))
        column = self._column(count, tuple(examples), tuple(far))
        self.steps.append((column, function, operands))
        return column

    def _column(self, count: int, examples: Numbers, far: Numbers) -> SymbolicSize:
        """Formulas that agree on every made-up sample give one column. `replay` checks that."""
        column = SymbolicSize(self, count, examples, far)
        if len(set(far)) == 1:  # `size == 1` and `size < 5` agree, but only for large sizes
            return column
        return self._known.setdefault((count, type(examples[0]), examples, far), column)

    def replay(self, sizes: Sequence[Numbers]) -> Values | None:
        """Every column's numbers for a real batch, or None if the graph doesn't hold for it."""
        values = dict(zip(self.inputs, sizes, strict=True))
        if [values[column] for column in self.inputs] != list(sizes):
            return None
        try:
            for column, function, operands in self.steps:
                given = (values[x] if type(x) is SymbolicSize else repeat(x) for x in operands)
                numbers = tuple(map(function, *given))
                if values.setdefault(column, numbers) != numbers:
                    return None
            holds = all(all(map(test, values[column])) for test, column in self.conditions)
        except (ArithmeticError, TypeError, ValueError):  # as from a size that is down to 0
            return None
        return values if holds else None

    def tensors(self, values: Values) -> list[Tensor]:
        """The graph's inputs for the batch that gave these `values`."""
        numbers = (
            [n for column in self.read[dtype] for n in values[column]] for dtype in self.dtypes
        )
        return [
            send(torch.tensor(own, dtype=dtype, device="cpu"), self.device)
            for own, dtype in zip(numbers, self.dtypes, strict=True)
        ]


def is_tracing() -> bool:
    return RECORDER.get() is not None


def size_device() -> Any:
    """Where masks and counts are worked out: on the host, or in a graph on its device."""
    return recorder.device if (recorder := RECORDER.get()) else "cpu"


def widest_float() -> torch.dtype:
    """For the numbers that are worked out at `home()`."""
    return _widest_float(torch.device(size_device()))


def _widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in DEVICES_WITHOUT_FLOAT64 else torch.float64

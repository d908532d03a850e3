"""Stand-ins for the samples' sizes while `compile=True` traces a model.

One graph has to serve every batch of a padded shape, so the trace must not depend on the lengths
of the batch at hand. It gets a `SymbolicSize` instead, which stands for one number per sample in
any batch. A `SizeRecorder` notes the arithmetic on it, and each answer that the graph relies on:

    the model runs         the recorder notes           replayed for the lengths (8, 5)
    half = length // 2     a step: floordiv(length, 2)  half is (4, 2)
    if half > 1:           a condition: it is True      it holds, so the graph is used
    x / half               half is read as a tensor     the graph is given tensor([4, 2])

For the lengths (8, 3) the condition fails, and that batch runs uncompiled. To answer the `if`
during the trace, a symbolic size carries made-up example values.
"""

from collections.abc import Iterable, Sequence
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

Numbers = tuple[float, ...]  # one for each sample: ints, floats or bools
RealSizes = dict["SymbolicSize", Numbers]  # what each symbolic size is in one real batch


class Untraceable(UnsupportedOperation):
    """No graph can stand for this call, whatever the sizes."""


class SymbolicSize:
    """One number per sample, in batches that are yet to come.

    `examples` are its values for made-up samples that fit the padded shape. `large_examples` are
    its values for far larger ones. They tell apart formulas that agree for small sizes, such as
    `length // 64` and 0.
    """

    def __init__(
        self, recorder: "SizeRecorder", batch_size: int, examples: Numbers, large_examples: Numbers
    ) -> None:
        self.recorder = recorder
        self.batch_size = batch_size
        self.examples = examples
        self.large_examples = large_examples

    def __len__(self) -> int:
        return self.batch_size

    def __getitem__(self, sample: int) -> NoReturn:
        raise Untraceable("runs one sample at a time")

    def require(self, condition: Func) -> None:
        """The graph will serve only batches in which `condition` holds for each sample's value."""
        self.recorder.conditions.append((condition, self))

    def is_always(self, value: float) -> bool:
        if set(self.examples) != {value}:
            # This needs no condition: it leads to code that suits any sizes, or to a refusal.
            return False
        self.require(lambda number: number == value)
        return True

    @cached_property
    def uniform(self) -> bool:
        """Whether all samples have the same value, and not just by the chance of the examples."""
        first = self.examples[0]
        is_constant = set(self.large_examples) == {first}
        has_no_room_for_padding = first == 1
        return (is_constant or has_no_room_for_padding) and self.is_always(first)

    @cached_property
    def widest(self) -> float:
        widest = max(self.examples)
        self.require(lambda number: number <= widest)
        return widest

    @cached_property
    def tensor(self) -> Tensor:
        """The values as a tensor of [B], which is a slice of one of the graph's inputs."""
        return self.recorder.read_as_tensor(self)


class SizeRecorder:
    """Records what one trace computes from the sizes, and replays it for each real batch."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.inputs: list[SymbolicSize] = []
        self.steps: list[tuple[SymbolicSize, Func, Sequence[Any]]] = []  # result, func, operands
        self.conditions: list[tuple[Func, SymbolicSize]] = []
        self._known: dict[tuple[Any, ...], SymbolicSize] = {}

        # The graph has two inputs for sizes: all the ints that it reads, and all the floats.
        self._float_dtype = _widest_float(device)
        self._read: dict[torch.dtype, list[SymbolicSize]] = {torch.int64: [], self._float_dtype: []}
        # How much it will read isn't known yet, and the values don't matter to the tracer.
        self.placeholders = {
            dtype: torch.ones(1, dtype=dtype, device=device).expand(2**30) for dtype in self._read
        }

    def add_input(
        self, batch_size: int, examples: Numbers, large_examples: Numbers
    ) -> SymbolicSize:
        """The sizes in one padded dim of an argument. The first example is the padded width."""
        size = self._find_or_make(batch_size, examples, large_examples)
        self.inputs.append(size)
        width = examples[0]
        size.require(lambda number: 0 < number <= width)
        return size

    def record(self, function: Func, operands: Sequence[Any]) -> SymbolicSize:
        """`function(*operands)`, of which at least one is symbolic and the rest are numbers."""
        symbolic = [x for x in operands if type(x) is SymbolicSize]
        examples = _apply(function, operands, {x: x.examples for x in symbolic})
        large_examples = _apply(function, operands, {x: x.large_examples for x in symbolic})
        result = self._find_or_make(symbolic[0].batch_size, examples, large_examples)
        self.steps.append((result, function, operands))
        return result

    def _find_or_make(
        self, batch_size: int, examples: Numbers, large_examples: Numbers
    ) -> SymbolicSize:
        """Formulas that agree on every example give one object, and so count as the same size.

        That is how the two branches of a residual block line up. `replay` checks that they agree.
        """
        size = SymbolicSize(self, batch_size, examples, large_examples)
        if len(set(large_examples)) == 1:  # `n == 1` and `n < 5` agree, but only for large sizes
            return size
        key = (batch_size, type(examples[0]), examples, large_examples)
        return self._known.setdefault(key, size)

    def read_as_tensor(self, size: SymbolicSize) -> Tensor:
        """Give `size` the next slice of the graph's input for its dtype."""
        dtype = self._float_dtype if isinstance(size.examples[0], float) else torch.int64
        start = sum(len(earlier) for earlier in self._read[dtype])
        self._read[dtype].append(size)
        return self.placeholders[dtype].narrow(0, start, len(size))

    def replay(self, input_sizes: Sequence[Numbers]) -> RealSizes | None:
        """Every size's values for a real batch, or None if the graph doesn't hold for it."""
        real: RealSizes = {}
        # A size that gets its values a second time stands for two formulas, which must agree.
        for size, numbers in zip(self.inputs, input_sizes, strict=True):
            if real.setdefault(size, numbers) != numbers:
                return None
        try:
            for size, function, operands in self.steps:
                numbers = _apply(function, operands, real)
                if real.setdefault(size, numbers) != numbers:
                    return None
            for condition, size in self.conditions:
                if not all(map(condition, real[size])):
                    return None
        except (ArithmeticError, TypeError, ValueError):
            # The model's arithmetic fails, as when a size is down to 0. Uncompiled, it says why.
            return None
        return real

    def graph_inputs(self, real: RealSizes) -> list[Tensor]:
        """The tensors that take the place of `placeholders`, for a batch that was replayed."""
        tensors = []
        for dtype, sizes in self._read.items():
            numbers = [number for size in sizes for number in real[size]]
            tensors.append(send(torch.tensor(numbers, dtype=dtype, device="cpu"), self.device))
        return tensors


def _apply(function: Func, operands: Sequence[Any], values: RealSizes) -> Numbers:
    """`function` for each sample, with the `values` of the operands that are symbolic."""
    columns: list[Iterable[Any]] = [
        values[x] if type(x) is SymbolicSize else repeat(x) for x in operands
    ]
    return tuple(map(function, *columns))


def is_tracing() -> bool:
    return RECORDER.get() is not None


def size_device() -> torch.device | str:
    """Where masks and counts are worked out: on the CPU, or in a graph on the graph's device."""
    recorder = RECORDER.get()
    return "cpu" if recorder is None else recorder.device


def widest_float() -> torch.dtype:
    """The most precise dtype that `size_device()` has."""
    return _widest_float(torch.device(size_device()))


def _widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in DEVICES_WITHOUT_FLOAT64 else torch.float64

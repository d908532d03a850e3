"""Run the engine once under `make_fx`, for a graph that takes the real sizes as an input.

The trace runs on the batch's padded tensors, but with symbolic sizes. Their example values decide
each branch, so a model may refuse them: a U-Net needs multiples of 32, and a 7x7 convolution needs
at least 7 pixels. So several sets of examples are tried, from the most general on. For a width of
128, they are drawn from:

    64, 65, ... 128     then 102, 103, ... 128     then 64, 96, 128     then the batch's own sizes
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._core.nested import data_of, mapped
from ..._core.restoring import keeping_attributes, keeping_random_state
from ...containers import Padded
from ..attributes import CONSTANT
from ..boundary import batch_first, new_pass, tracked
from ..dispatch import untracked
from ..extent import Extent
from ..forward_pass import forward_pass
from ..symbolic_sizes import RECORDER, Numbers, SizeRecorder, SymbolicSize, Untraceable
from ..table import Call, Func, UnsupportedOperation, refusing
from .inputs import CallInputs
from .side_effects import refusing_side_effects

# The ranges to draw examples from: the least share of the padded width, and a step.
_EXAMPLE_RANGES = [(0.5, 1), (0.8, 1), (0.5, 32)]


@dataclass
class Graph:
    # Takes `recorder.graph_inputs(...)` and then `CallInputs.tensors`. Gives a list of tensors.
    function: Func
    recorder: SizeRecorder
    output: Any  # the model's output, with an `OutputSlot` in place of each tensor
    objects: list[object]  # kept alive, since the graph's key holds their ids


class OutputSlot:
    """Which of the graph's results goes here, and the sizes in each of its ragged dims.

    It is no dataclass, since `mapped` would open one.
    """

    def __init__(self, index: int, sizes: dict[int, SymbolicSize]) -> None:
        self.index = index
        self.sizes = sizes


class _Examples(NamedTuple):
    """Made-up sizes for one padded dim, as `SymbolicSize` describes them."""

    fitting: Numbers
    large: Numbers


def trace(run: Func, model: nn.Module, call: Call, inputs: CallInputs) -> Graph:
    """The most general graph of `run(call)` that holds for this batch."""
    for examples in _sets_of_examples(inputs):
        try:
            graph = _trace_with(examples, run, model, call, inputs)
        except Untraceable as error:
            failure: UnsupportedOperation = error
        except Exception as error:
            # A trial of the user's model, which may fail in any way on made-up sizes. If every set
            # fails, the warning quotes the last error.
            failure = UnsupportedOperation(f"with a sample that fills the padded shape, {error}")
        else:
            if graph.recorder.replay(inputs.sizes()) is not None:
                return graph
            failure = UnsupportedOperation("it goes another way for each batch's sizes")
    raise failure


def _sets_of_examples(inputs: CallInputs) -> Iterator[list[_Examples]]:
    """Each set has examples for every padded dim of every argument.

    Dims with the same seed get the same examples, and so count as one size. Arguments are first
    taken to be unrelated. Then they share the sizes that they share in this batch, as an image and
    its label map do.
    """
    widths = [width for batch in inputs.batches for width in batch._extent()[1:]]
    unrelated_seeds = [str(index) for index in range(len(widths))]
    shared_seeds = _shared_seeds(inputs.batches)
    choices_of_seeds = [unrelated_seeds]
    if len(set(shared_seeds)) < len(shared_seeds):
        choices_of_seeds.append(shared_seeds)

    for least_share, step in _EXAMPLE_RANGES:
        for seeds in choices_of_seeds:
            yield [
                _draw_examples(width, seed, least_share, step)
                for width, seed in zip(widths, seeds, strict=True)
            ]

    own_examples = []
    for width, sizes, seed in zip(widths, inputs.sizes(), shared_seeds, strict=True):
        large = _draw_examples(width, seed, least_share=0, step=1).large
        own_examples.append(_Examples((width, *sizes), large))
    yield own_examples


def _shared_seeds(batches: list[Padded]) -> list[str]:
    """A seed for each padded dim. Two arguments get the same where they have the same sizes."""
    seeds = []
    for batch in batches:
        sizes_by_dim = batch.sizes.T.tolist()
        for dim, sizes in enumerate(sizes_by_dim):
            # Height and width stay unrelated, even if every image of this batch is square.
            occurrence = sizes_by_dim[:dim].count(sizes)
            seeds.append(repr((sizes, occurrence)))
    return seeds


def _draw_examples(width: int, seed: str, least_share: float, step: int) -> _Examples:
    generator = random.Random(seed)
    step = math.gcd(width, step)
    too_small = int((width - 1) * least_share)
    fitting = generator.choices(range(width, too_small, -step), k=32)
    large = generator.choices(range(1024, 65536, step), k=128)
    # The first example fills the shape, so every tensor is as wide as the padded input makes it.
    return _Examples((width, *fitting), tuple(large))


def _trace_with(
    examples: list[_Examples], run: Func, model: nn.Module, call: Call, inputs: CallInputs
) -> Graph:
    from torch.fx.experimental.proxy_tensor import make_fx  # the import takes seconds

    recorder = SizeRecorder(inputs.device)
    unused_examples = iter(examples)
    results: list[Tensor] = []
    output_with_slots = None

    def to_symbolic(value: Any, stand_ins: list[Tensor]) -> Any:
        if type(value) is not Padded:
            return inputs.substitute(value, stand_ins)
        sizes = []
        for _ in value.dims:
            fitting, large = next(unused_examples)
            sizes.append(Extent(recorder.add_input(len(value), fitting, large)))
        return tracked(inputs.substitute(value.data, stand_ins), value._axes, sizes)

    def to_slot(value: Any) -> Any:
        # An `Extent` passes for a number, but isn't the same in the next batch.
        if type(value) is not Extent and isinstance(value, CONSTANT):
            return value
        if not isinstance(value, Tensor):
            kind = type(value).__name__
            raise Untraceable(f"it returns a {kind}, which is no tensor or number")
        data, sizes = batch_first(value)
        results.append(data)
        return OutputSlot(len(results) - 1, {dim: size.values for dim, size in sizes.items()})

    def forward(*graph_inputs: Tensor) -> list[Tensor]:
        nonlocal output_with_slots
        stand_ins = list(graph_inputs[len(recorder.placeholders) :])
        with untracked():
            symbolic_call = mapped(call, partial(to_symbolic, stand_ins=stand_ins))
            notes = new_pass(symbolic_call)
        with forward_pass(notes):
            substitute = partial(inputs.substitute, stand_ins=stand_ins)
            with keeping_attributes(model, substitute), refusing_side_effects(model, symbolic_call):
                output = run(symbolic_call)
            with untracked():
                output_with_slots = mapped(output, to_slot)
        return results

    with untracked():  # the tracer runs the model for real, and the model may write to its tensors
        copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs.tensors]
    tracer = make_fx(forward, decomposition_table={})  # with no table, it would leave `detach` out
    token = RECORDER.set(recorder)
    try:
        with keeping_random_state(data_of(inputs.batches)):
            module = refusing(tracer, *recorder.placeholders.values(), *copies)
    finally:
        RECORDER.reset(token)
    return Graph(module.forward, recorder, output_with_slots, inputs.objects)

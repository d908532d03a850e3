"""Run the engine once under a tracer, for a graph that takes the real sizes as an input."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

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
from .state import State
from .watching import watched

Samples = list[
    tuple[Numbers, Numbers]
]  # for each padded dim, a `SymbolicSize`'s probes and far sizes


@dataclass
class Graph:
    """`function` takes the sizes and then the state's tensors, and gives the output's."""

    function: Func
    recorder: SizeRecorder
    output: Any  # with a `Slot` for each tensor
    objects: list[Any]


class Slot:
    def __init__(self, index: int, sizes: dict[int, SymbolicSize]) -> None:
        self.index, self.sizes = index, sizes


def trace(run: Func, model: nn.Module, call: Call, state: State) -> Graph:
    """The most general graph of `run(call)` that holds for this batch."""
    for samples in _made_up_samples(state):
        failure = UnsupportedOperation("it goes another way for each batch's sizes")
        try:
            graph = _trace(run, model, call, state, samples)
            if graph.recorder.replay(state.sizes()) is not None:
                return graph
        except Untraceable as error:
            failure = error
        except Exception as error:  # the model may not take those sizes
            failure = UnsupportedOperation(f"with a sample that fills the padded shape, {error}")
    raise failure


def _made_up_samples(state: State) -> Iterator[Samples]:
    """Ever fewer sizes, for models that need large ones or multiples, and at last the batch's own.

    Arguments are first taken for unrelated. Then they have the same sizes where the batch has
    that, as an image and its labels do.
    """
    widths = [width for batch in state.batches for width in batch._extent()[1:]]
    unrelated, tied = list(map(str, range(len(widths)))), []
    for batch in state.batches:
        own = batch.sizes.T.tolist()
        tied += [repr((sizes, own[:dim].count(sizes))) for dim, sizes in enumerate(own)]
    for least, stride in [(0.5, 1), (0.8, 1), (0.5, 32)]:
        for seeds in [unrelated, tied] if len(set(tied)) < len(tied) else [unrelated]:
            yield [_draw(*pair, least, stride) for pair in zip(widths, seeds, strict=True)]
    columns = zip(widths, state.sizes(), tied, strict=True)
    yield [((width, *own), _draw(width, seed, 0, 1)[1]) for width, own, seed in columns]


def _draw(width: int, seed: str, least: float, stride: int) -> tuple[Numbers, Numbers]:
    """The first probe fills the shape, so every tensor is as wide as the padded input makes it."""
    draw, step = random.Random(seed), math.gcd(width, stride)
    probes = draw.choices(range(width, int((width - 1) * least), -step), k=32)
    return (width, *probes), tuple(draw.choices(range(1024, 65536, step), k=128))


def _trace(run: Func, model: nn.Module, call: Call, state: State, samples: Samples) -> Graph:
    from torch.fx.experimental.proxy_tensor import make_fx  # which takes seconds

    recorder, columns = SizeRecorder(state.device), iter(samples)
    graph = Graph(run, recorder, None, state.objects)
    results: list[Tensor] = []

    def enter(x: Any, tensors: list[Tensor]) -> Any:
        if type(x) is not Padded:
            return state.swapped(x, tensors)
        sizes = [Extent(recorder.start(len(x), *next(columns))) for _ in x.dims]
        return tracked(state.swapped(x.data, tensors), x._axes, sizes)

    def leave(x: Any) -> Any:
        if type(x) is not Extent and isinstance(x, CONSTANT):
            return x
        if not isinstance(x, Tensor):
            raise Untraceable(f"it returns a {type(x).__name__}, which is no tensor or number")
        data, sizes = batch_first(x)
        results.append(data)
        return Slot(len(results) - 1, {dim: size.values for dim, size in sizes.items()})

    def forward(*inputs: Tensor) -> list[Tensor]:
        tensors = list(inputs[len(recorder.dtypes) :])
        with untracked():
            own = mapped(call, lambda x: enter(x, tensors))
            notes = new_pass(own)
        with forward_pass(notes):
            swapped = partial(state.swapped, tensors=tensors)
            with keeping_attributes(model, swapped), watched(model, own):
                output = run(own)
            with untracked():
                graph.output = mapped(output, leave)
        return results

    with untracked():  # the tracer runs the model for real, and that may write to them
        copies = [x.detach().clone().requires_grad_(x.requires_grad) for x in state.tensors]
    token = RECORDER.set(recorder)
    try:
        with keeping_random_state(data_of(state.batches)):
            # With no table at all, it would leave `detach` out.
            module = refusing(
                make_fx(forward, decomposition_table={}), *recorder.stand_ins.values(), *copies
            )
    finally:
        RECORDER.reset(token)
    graph.function = module.forward
    return graph

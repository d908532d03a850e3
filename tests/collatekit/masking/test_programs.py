"""Any program made of supported operations is exact. `--sweep N` tries N of them."""

import copy
import random
import warnings

import torch
from hypothesis import assume, event, example, given, settings
from hypothesis import strategies as st
from torch import nn

from collatekit import Pad, masked

from .helpers import assert_same, sequences
from .programs import STEPS, Program

# Layouts change often, so that the other steps meet many.
NAMES = [*STEPS, "merge", "merge", "permute", "permute"]


def draw_program(seed, longest):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kinds, count = draw.choice(["R", "RF", "FR", "RR", "FRR"]), draw.randint(1, 4)
    steps = [(draw.choice(NAMES), draw.randrange(1000)) for _ in range(draw.randint(2, longest))]
    return draw, kinds, count, Program(steps, "B" + kinds)


def check(program, wrapped, draw, kinds, count, seed, size=None):
    sizes = [[draw.randint(1, 5) if kind == "R" else 3 for kind in kinds] for _ in range(count)]
    if kinds.endswith("RR") and seed % 3 == 0:  # other sides, but the same area
        sizes = [[*sizes[0][:-2], *draw.sample(sizes[0][-2:], 2)] for _ in sizes]
    samples = [torch.randn(size, dtype=torch.float64) for size in sizes]
    others = sequences([draw.randint(1, 5) for _ in samples], width=2)

    alone = [program(x[None], other[None])[0] for x, other in zip(samples, others, strict=True)]
    assume(all(output.isfinite().all() for output in alone))
    ragged = tuple(dim for dim, kind in enumerate(kinds) if kind == "R")
    batch = Pad(torch.nan, dims=ragged, size=size)(samples), Pad(torch.nan, size=size)(others)
    together = wrapped(*batch)
    assert_same(program, list(together.unbind()), alone, tolerance=1e-7)


@example(374782)  # a table for each sample meets a batch that is merged with a ragged dim
@given(st.integers(0, 2**32))
def test_a_random_program_gives_each_sample_what_it_gives_alone(seed):
    draw, kinds, count, program = draw_program(seed, longest=8)
    check(program, masked(program), draw, kinds, count, seed)


class OnACopy(nn.Module):
    """A `Program` keeps notes in its attributes, and a model that changes those isn't traced."""

    def __init__(self, program):
        super().__init__()
        self.program = program

    def forward(self, x, other):
        return copy.copy(self.program)(x, other)


@settings(max_examples=settings().max_examples // 5)  # tracing takes long
@given(st.integers(0, 2**32))
def test_a_graph_that_was_traced_on_other_sizes_does_so_too(seed):
    draw, kinds, count, program = draw_program(seed, longest=4)
    wrapped = masked(OnACopy(program), compile={"disable": True})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in range(3):
            check(program, wrapped, draw, kinds, count, seed + batch, size=6)
    event(str(caught[0].message).partition(": ")[2][:60] if caught else "traced")

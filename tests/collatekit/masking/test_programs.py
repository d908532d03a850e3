"""Any program made of supported operations is exact. `--sweep N` tries N of them."""

import random

import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st

from collatekit import Pad, masked

from .helpers import assert_same, pad_time, sequences
from .programs import STEPS, Program

# Layouts change often, so that the other steps meet many.
NAMES = [*STEPS, "merge", "merge", "permute", "permute"]


@example(374782)  # a table for each sample meets a batch that is merged with a ragged dim
@given(st.integers(0, 2**32))
def test_a_random_program_gives_each_sample_what_it_gives_alone(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kinds, count = draw.choice(["R", "RF", "FR", "RR", "FRR"]), draw.randint(1, 4)
    steps = [(draw.choice(NAMES), draw.randrange(1000)) for _ in range(draw.randint(2, 8))]
    sizes = [[draw.randint(1, 5) if kind == "R" else 3 for kind in kinds] for _ in range(count)]
    if kinds.endswith("RR") and seed % 3 == 0:  # other sides, but the same area
        sizes = [[*sizes[0][:-2], *draw.sample(sizes[0][-2:], 2)] for _ in sizes]
    samples = [torch.randn(size, dtype=torch.float64) for size in sizes]
    others = sequences([draw.randint(1, 5) for _ in samples], width=2)

    program = Program(steps, "B" + kinds)
    alone = [program(x[None], other[None])[0] for x, other in zip(samples, others, strict=True)]
    assume(all(output.isfinite().all() for output in alone))
    ragged = tuple(dim for dim, kind in enumerate(kinds) if kind == "R")
    together = masked(program)(Pad(torch.nan, dims=ragged)(samples), pad_time(others))
    assert_same(program, list(together.unbind()), alone, tolerance=1e-7)

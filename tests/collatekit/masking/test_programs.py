"""Any program made of supported operations is exact. `--sweep N` tries N of them.

The batch size, the lengths and the fixed sizes all come from 1 to 4, so that they often coincide.
"""

import copy
import random
import warnings
from functools import partial

import pytest
import torch
from hypothesis import settings
from torch import nn

from collatekit import Collate, Pad, masked, predict

from ..helpers import slow
from .helpers import assert_same, sequences
from .programs import STEPS, Program

# Layouts change often, so that the other steps meet many.
NAMES = [*STEPS, "merge", "merge", "permute", "permute", "large_gains"]
COUNT = settings().max_examples  # which --sweep sets


def seeds(count, quick):
    """One program for each seed. `make test` runs the first `quick` of them."""
    return pytest.mark.parametrize("seed", [*range(quick), *slow(*range(quick, count))])


class Case:
    """A random program, and random batches for it."""

    def __init__(self, seed, most_steps):
        self.draw = draw = random.Random(seed)
        torch.manual_seed(seed)
        self.kinds = draw.choice(["R", "RF", "FR", "RR", "FRR"])
        self.count, self.channels = draw.randint(1, 4), draw.randint(1, 4)
        length = draw.randint(2, most_steps)
        steps = [(draw.choice(NAMES), draw.randrange(1000)) for _ in range(length)]
        self.program = Program(steps, "B" + self.kinds)

    def samples(self):
        """Each is a pair of arguments."""
        draw = self.draw
        sizes = [
            [draw.randint(1, 4) if kind == "R" else self.channels for kind in self.kinds]
            for _ in range(self.count)
        ]
        if self.kinds.endswith("RR") and draw.random() < 0.3:  # other sides, but the same area
            sizes = [[*sizes[0][:-2], *draw.sample(sizes[0][-2:], 2)] for _ in sizes]
        others = sequences([draw.randint(1, 4) for _ in sizes], width=2)
        pairs = zip(sizes, others, strict=True)
        return [(torch.randn(size, dtype=torch.float64), other) for size, other in pairs]

    def collate(self, value=torch.nan, size=None):
        ragged = tuple(dim for dim, kind in enumerate(self.kinds) if kind == "R")
        return Collate({0: Pad(value, dims=ragged, size=size), 1: Pad(value, size=size)})

    def check(self, wrapped, size=None):
        samples = self.samples()
        expected = each_alone(self.program, samples)
        together = wrapped(*self.collate(size=size)(samples))
        assert_same(self.program, list(together.unbind()), expected, tolerance=1e-6)


def each_alone(program, samples):
    outputs = [program(x[None], other[None])[0] for x, other in samples]
    if not all(output.abs().max() < 1e4 for output in outputs):
        pytest.skip("this program's outputs are too large to compare")
    return outputs


@seeds(COUNT, quick=15)
def test_a_random_program_gives_each_sample_what_it_gives_alone(seed):
    case = Case(seed, most_steps=24)
    case.check(masked(case.program))


def outputs_and_gradient(program, outputs):
    flat = torch.cat([output.flatten() for output in outputs])
    [gradient] = torch.autograd.grad(flat.sum(), program.table)
    return flat.double(), gradient.double()


# Two ways to round drift apart in a deep program, so the bounds are wide. But 100 roundings of a
# bfloat16 are nearly the value itself, and would let a wrong result through.
@pytest.mark.parametrize(("dtype", "roundings"), [(torch.float32, 100), (torch.bfloat16, 10)])
@seeds(COUNT // 3, quick=2)
def test_in_low_precision_it_is_as_near_to_the_truth_as_the_sample_alone(dtype, roundings, seed):
    case = Case(seed, most_steps=24)
    program, samples = copy.deepcopy(case.program).to(dtype), case.samples()
    samples = [(x.to(dtype), other.to(dtype)) for x, other in samples]
    precise = copy.deepcopy(program).double()
    truth = each_alone(precise, [(x.double(), other.double()) for x, other in samples])

    truth = outputs_and_gradient(precise, truth)
    alone = outputs_and_gradient(program, each_alone(program, samples))
    together = outputs_and_gradient(program, masked(program)(*case.collate()(samples)).unbind())
    for right, own, batched in zip(truth, alone, together, strict=True):
        assert batched.isfinite().all() or not own.isfinite().all()
        rounding = (own - right).abs().max() + torch.finfo(dtype).eps * (1 + right.abs().max())
        assert not (batched - right).abs().max() > roundings * rounding


class Around(nn.Module):
    def __init__(self, program):
        super().__init__()
        # A `Program` keeps notes in its attributes. If runs outside changed those, each batch
        # would get a graph of its own. If this run did, it wouldn't be traced at all.
        self.program = copy.copy(program)

    def forward(self, x, other):
        return copy.copy(self.program)(x, other)


class WithAHead(nn.Module):
    """A `Program` between steps that stay batched, with as many classes as chance has it."""

    def __init__(self, program, classes, pools):
        super().__init__()
        self.program, self.pools = program, pools
        self.table = nn.Parameter(torch.randn(classes, dtype=torch.float64))

    def forward(self, x, other):
        x = self.program(x * self.table[0], other)[..., None] * self.table
        if not self.pools:
            return x.tanh()
        return x.reshape(x.size(0), -1, len(self.table)).mean(1)


@pytest.mark.parametrize("alone", ["", "program"])
@seeds(COUNT // 3, quick=3)
def test_it_does_so_with_a_part_or_the_whole_run_alone(alone, seed):
    case = Case(seed, most_steps=8)
    case.program = WithAHead(case.program, case.draw.randint(1, 4), case.draw.random() < 0.5)
    wrapped = masked(case.program, alone=alone)
    for _ in range(2):  # the second batch relies on what trials have learned from the first
        case.check(wrapped)
        case.count = case.draw.randint(1, 4)


@pytest.mark.parametrize("is_masked", [True, False])
@seeds(COUNT // 3, quick=2)
def test_predict_does_so_with_or_without_masked(is_masked, seed):
    def forward(model, batch):
        return model(*batch) if is_masked else model(*(field.data for field in batch))

    # Without padding predict is exact whatever `masked` does, so only a bare model may end there.
    warnings.filterwarnings("error" if is_masked else "ignore", "predict ran without padding")
    case = Case(seed, most_steps=8)
    model = WithAHead(case.program, case.draw.randint(1, 4), case.draw.random() < 0.5)
    samples = [sample for _ in range(4) for sample in case.samples()]
    results = predict(
        masked(model) if is_masked else model,
        samples,
        case.collate(value=0),
        batch_size=case.count,
        forward=forward,
    )
    torch.testing.assert_close(results, each_alone(model, samples), rtol=1e-4, atol=1e-4)


@seeds(COUNT // 5, quick=2)  # tracing takes long
def test_a_graph_that_was_traced_on_other_sizes_does_so_too(seed, monkeypatch, recwarn):
    """Three programs in ten can't be traced, and say so. Then the next one is tried."""

    def run(graph, *inputs):
        runs.append(graph)
        return graph(*inputs)

    monkeypatch.setattr(torch, "compile", lambda graph, **options: partial(run, graph))
    warnings.simplefilter("always")
    for attempt in range(20):
        case, runs = Case(20 * seed + attempt, most_steps=4), []
        wrapped = masked(Around(case.program), compile=True)
        recwarn.clear()
        for _ in range(3):
            case.check(wrapped, size=6)
        if not any("uncompiled" in str(warning.message) for warning in recwarn):
            break
    assert len(runs) == 3, "the batches didn't go through a graph"
    assert len(set(runs)) == 1, "a batch was traced anew"

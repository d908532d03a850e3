"""PackBatchSampler and MicroBatches."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

from collatekit import Collate, CollateError, MicroBatches, PackBatchSampler, Pad, diagnose
from tests.helpers import TOLERANCE

some_lengths = st.lists(st.integers(0, 20), max_size=60)


def lognormal(count, seed=0):
    return np.random.default_rng(seed).lognormal(5, 0.8, count).clip(8, 1024).astype(int)


@given(some_lengths, st.integers(20, 50), st.integers(1, 3), st.booleans())
def test_every_sample_comes_once_within_the_budget_in_equal_steps(lengths, budget, ranks, shuffle):
    options = {"budget": budget, "shuffle": shuffle}
    assume(math.ceil(len(PackBatchSampler(lengths, **options)) / ranks) * ranks <= len(lengths))
    samplers = [
        PackBatchSampler(lengths, rank=r, world_size=ranks, **options) for r in range(ranks)
    ]
    epochs = [[list(sampler) for sampler in samplers] for _ in range(3)]
    for shares in epochs:
        assert {len(share) for share in shares} == {len(samplers[0])}
        rows = [row for share in shares for row in share]
        assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
        assert all(row and sum(lengths[index] for index in row) <= budget for row in rows)
    assert shuffle or epochs[0] == epochs[1]


@given(some_lengths, st.integers(20, 50))
def test_it_takes_as_many_rows_as_best_fit_decreasing_one_sample_at_a_time(lengths, budget):
    rooms = []
    for length in sorted(lengths, reverse=True):
        fitting = [room for room in rooms if room >= length]
        if fitting:
            rooms.remove(min(fitting))
        rooms.append(min(fitting, default=budget) - length)
    assert len(PackBatchSampler(lengths, budget=budget)) == len(rooms)


def test_rows_are_nearly_full():
    lengths = lognormal(5000)
    assert lengths.sum() / (2048 * len(PackBatchSampler(lengths, budget=2048))) >= 0.995


@pytest.mark.parametrize("count", [200, 5000])
def test_most_rows_are_new_in_the_next_epoch(count):
    sampler = PackBatchSampler(lognormal(count), budget=2048)
    first, second = (set(map(tuple, sampler)) for _ in range(2))
    assert len(first & second) < len(first) / 2


def test_it_resumes_in_mid_epoch_and_refuses_another_samplers_state():
    straight, resumed = (PackBatchSampler(lognormal(300), budget=2048, seed=3) for _ in range(2))
    straight.set_epoch(2)
    rows = iter(straight)
    next(rows), next(rows)
    state = json.loads(json.dumps(straight.state_dict()))
    resumed.load_state_dict(state)
    assert list(pickle.loads(pickle.dumps(resumed))) == list(resumed) == list(rows)
    assert list(resumed) == list(straight)
    with pytest.raises(ValueError, match="other sizes or settings"):
        PackBatchSampler(lognormal(300), budget=2000, seed=3).load_state_dict(state)


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3, 12, 30], {}, r"sample 1 has size 12, .*budget=8\. .*\nFix: raise the budget to 30"),
        ([1.5], {}, "one whole number per sample"),
        ([(2, 2)], {}, "one whole number per sample"),
        ([8, 8, 8], {"world_size": 2}, "Use fewer ranks"),
    ],
)
def test_what_can_not_be_packed_is_named(lengths, options, message):
    with pytest.raises(ValueError, match=message):
        PackBatchSampler(lengths, budget=8, **options)


@pytest.mark.parametrize("seed", range(5))
def test_micro_batches_leave_little_padding(seed):
    lengths = lognormal(64, seed)
    parts = MicroBatches(Pad(), len, budget=2048)([torch.ones(n) for n in lengths])
    assert lengths.sum() / sum(part.data.numel() for part in parts) >= 0.8


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6))), st.sampled_from([math.prod, sum]))
def test_micro_batches_hold_each_sample_once_within_the_budget(sizes, cost):
    parts = MicroBatches(list, sizes.__getitem__, budget=40, cost=cost)(range(len(sizes)))
    assert sorted(index for part in parts for index in part) == list(range(len(sizes)))
    assert all(len(p) * cost(np.max([sizes[i] for i in p], axis=0)) <= 40 for p in parts)


def length_of(sample):
    return len(sample["x"])


def test_the_summed_gradients_of_micro_batches_are_the_random_batchs():
    dataset = [{"x": torch.randn(n, 3).double(), "y": n % 2} for n in lognormal(64).tolist()]
    model, collate = nn.Linear(3, 2).double(), Collate({"x": Pad()})

    def gradients(parts):
        model.zero_grad()
        for part in parts:
            logits = part["x"].with_data(model(part["x"].data).tanh()).mean()
            nn.functional.cross_entropy(logits, part["y"], reduction="sum").backward()
        return [parameter.grad for parameter in model.parameters()]

    split = pickle.loads(pickle.dumps(MicroBatches(collate, length_of, budget=2048)))
    loader = DataLoader(dataset, 64, shuffle=True, collate_fn=split, num_workers=1)
    [parts] = loader
    assert len(parts) > 3
    torch.testing.assert_close(gradients(parts), gradients([collate(dataset)]), **TOLERANCE)
    assert diagnose(DataLoader(dataset, 64, collate_fn=split)).problems == []


def test_micro_batches_name_the_sample_that_does_not_fit():
    split = MicroBatches(Pad(), len, budget=4)
    with pytest.raises(CollateError, match=r"sample 1 has size 5, .*\nFix: raise the budget to 5"):
        split([[1], [1] * 5])
    with pytest.raises(CollateError, match=r"holds samples \[1, 2\].*sample 1 is \[1, 3\]"):
        split([torch.ones(4, 2), torch.ones(1, 2), torch.ones(1, 3)])


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9))),
    st.integers(1, 5),
    st.sampled_from([math.prod, sum]),
)
def test_the_number_of_parts_follows_from_the_number_of_samples_alone(sizes, count, cost):
    parts = MicroBatches(list, sizes.__getitem__, parts=count, cost=cost)(range(len(sizes)))
    assert len(parts) == min(count, len(sizes))
    assert all(parts)
    assert sorted(index for part in parts for index in part) == list(range(len(sizes)))


def test_a_fixed_number_of_parts_groups_by_size_and_keeps_to_the_budget():
    lengths = [2, 50, 2, 10, 10, 2, 10, 2, 10, 10]
    assert MicroBatches(list, int, parts=3, budget=50)(lengths) == [[50], [10] * 5, [2] * 4]
    with pytest.raises(CollateError, match="needs 3 parts"):
        MicroBatches(list, int, parts=2, budget=50)(lengths)


@pytest.mark.parametrize("options", [{}, {"parts": "any"}, {"parts": 0}, {"parts": "all"}])
def test_micro_batches_need_a_budget_or_a_number_of_parts(options):
    with pytest.raises(ValueError, match="parts"):
        MicroBatches(Pad(), len, **options)

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from collatekit import BucketBatchSampler, PackBatchSampler

LENGTHS = np.random.default_rng(0).integers(1, 60, 500)
IMAGES = np.random.default_rng(0).lognormal(4, 0.6, (2000, 2)).astype(int)
sizes_1d_or_2d = st.integers(1, 2).flatmap(
    lambda k: st.lists(st.tuples(*[st.integers(0, 12)] * k), min_size=1, max_size=80)
)
limits = st.sampled_from(
    [{"batch_size": n} for n in (1, 2, 5)] + [{"budget": 150}, {"budget": 400}]
)


def indices(batches):
    return sorted(index for batch in batches for index in batch)


def cost_of(batch, sizes, cost=math.prod):
    return len(batch) * cost(np.asarray(sizes).reshape(len(sizes), -1)[batch].max(0).tolist())


@given(sizes_1d_or_2d, limits, st.booleans(), st.sampled_from([math.prod, sum]))
def test_every_sample_comes_once_within_the_limit_and_len_is_exact(sizes, limit, shuffle, cost):
    sampler = BucketBatchSampler(sizes, shuffle=shuffle, cost=cost, **limit)
    for epoch in range(3):
        batches = list(sampler)
        costs = [cost_of(batch, sizes, cost) for batch in batches]
        assert len(batches) == len(sampler)
        assert indices(batches) == list(range(len(sizes)))
        assert all(0 < len(batch) <= limit.get("batch_size", math.inf) for batch in batches)
        assert max(costs) <= limit.get("budget", math.inf)
        assert epoch or costs[0] == max(costs)


@given(sizes_1d_or_2d, st.sampled_from([{"batch_size": 6}, {"budget": 900}]), st.integers(2, 3))
def test_ranks_take_equal_steps_and_share_out_every_sample(sizes, limit, world):
    sizes = sizes * world
    ranks = [BucketBatchSampler(sizes, rank=r, world_size=world, **limit) for r in range(world)]
    for _ in range(2):
        shares = [list(sampler) for sampler in ranks]
        assert {len(share) for share in shares} == {len(ranks[0])}
        assert all(batch for share in shares for batch in share)
        assert indices(b for share in shares for b in share) == list(range(len(sizes)))


def test_ranks_take_steps_of_similar_cost():
    ranks = [BucketBatchSampler(LENGTHS, batch_size=10, rank=r, world_size=2) for r in (0, 1)]
    costs = np.array([[cost_of(batch, LENGTHS) for batch in sampler] for sampler in ranks])
    assert costs.max(0).sum() < 1.05 * costs.mean(0).sum()


def test_ranks_that_cannot_be_evened_out_are_refused_at_once():
    with pytest.raises(ValueError, match="same number of steps"):
        BucketBatchSampler([4, 4, 4], budget=4, world_size=2)
    shares = [
        list(BucketBatchSampler([4, 1, 4, 1], budget=4, rank=r, world_size=2)) for r in (0, 1)
    ]
    assert sorted(shares[0] + shares[1]) == [[0], [1], [2], [3]]


@pytest.mark.parametrize("limit", [{"batch_size": 32}, {"budget": 200_000}])
def test_two_dims_are_grouped_better_than_by_area(limit):
    by_area = np.array_split(IMAGES.prod(1).argsort(), len(IMAGES) // 32)
    padded = sum(cost_of(batch, IMAGES) for batch in BucketBatchSampler(IMAGES, **limit))
    assert padded < 0.7 * sum(cost_of(batch, IMAGES) for batch in by_area)


def test_a_budget_is_mostly_used():
    assert len(BucketBatchSampler(LENGTHS, budget=600)) <= 1.15 * LENGTHS.sum() / 600


def test_clusters_of_size_are_never_mixed():
    sizes = [5, 500] * 32
    batches = [[sizes[i] for i in batch] for batch in BucketBatchSampler(sizes, batch_size=8)]
    assert sorted(batches) == [[5] * 8] * 4 + [[500] * 8] * 4


@pytest.mark.parametrize("sizes", [LENGTHS, IMAGES, range(1000, 1400), [7] * 400])
@pytest.mark.parametrize("by_budget", [False, True])
def test_membership_changes_with_the_epoch_without_set_epoch(sizes, by_budget):
    limit = {"budget": 16 * int(np.max(sizes, 0).prod())} if by_budget else {"batch_size": 16}
    sampler = BucketBatchSampler(sizes, **limit)
    first, second = ({frozenset(batch) for batch in sampler} for _ in range(2))
    assert len(first & second) < len(first) / 3


def test_epochs_follow_the_seed_and_set_epoch():
    sampler, twin = (BucketBatchSampler(LENGTHS, batch_size=8) for _ in range(2))
    epochs = [list(sampler) for _ in range(3)]
    for _ in range(2):
        twin.set_epoch(2)
        assert list(twin) == epochs[2]
    assert list(BucketBatchSampler(LENGTHS, batch_size=8, seed=1)) != epochs[0]


def test_only_a_pass_that_draws_a_batch_uses_up_its_epoch():
    sampler, twin = (BucketBatchSampler(LENGTHS, batch_size=8) for _ in range(2))
    iter(sampler)
    assert next(iter(sampler)) == next(iter(list(twin)))
    assert list(sampler) == list(twin)


def test_a_loader_with_workers_sees_the_same_epochs():
    sampler, twin = (BucketBatchSampler(LENGTHS, batch_size=100) for _ in range(2))
    loader = DataLoader(torch.arange(len(LENGTHS)), batch_sampler=sampler, num_workers=2)
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == list(twin)


def test_without_shuffle_every_pass_is_the_same():
    sampler = BucketBatchSampler(IMAGES, budget=200_000, shuffle=False)
    assert list(sampler) == list(sampler)


@pytest.mark.parametrize(("count", "expected"), [(33, [16, 17]), (65, [16, 17, 32]), (34, [2, 32])])
def test_a_remainder_of_one_is_spread(count, expected):
    assert sorted(map(len, BucketBatchSampler(range(count), batch_size=32))) == expected


def test_drop_last_gives_full_batches_and_drops_other_samples_each_epoch():
    sampler = BucketBatchSampler(LENGTHS, batch_size=32, drop_last=True)
    first, second = list(sampler), list(sampler)
    assert [len(batch) for batch in first] == [32] * 15
    assert indices(first) != indices(second)


def test_a_sample_over_budget_gets_its_own_batch_and_a_warning():
    with pytest.warns(UserWarning, match="sample 1, of size"):
        assert list(BucketBatchSampler([2, 50, 2], budget=10)) == [[1], [0, 2]]


@pytest.mark.parametrize("drawn", [0, 3, 5])
def test_a_saved_state_resumes_in_mid_epoch(drawn):
    sampler, resumed = (BucketBatchSampler(LENGTHS, batch_size=100) for _ in range(2))
    list(sampler)
    batches = iter(sampler)
    for _ in range(drawn):
        next(batches)
    resumed.load_state_dict(json.loads(json.dumps(sampler.state_dict())))
    resumed.set_epoch(1)
    assert list(resumed) == list(batches)
    assert list(resumed) == list(sampler)


def test_a_state_from_other_sizes_or_another_version_is_refused():
    sampler = BucketBatchSampler(LENGTHS, batch_size=8)
    next(iter(sampler))
    with pytest.raises(ValueError, match="other sizes"):
        BucketBatchSampler(LENGTHS[::-1], batch_size=8).load_state_dict(sampler.state_dict())
    with pytest.raises(ValueError, match="version 99"):
        sampler.load_state_dict(sampler.state_dict() | {"version": 99})


def test_no_samples_give_no_batches():
    assert (
        list(BucketBatchSampler([], batch_size=4)) == list(BucketBatchSampler([], budget=4)) == []
    )


@pytest.mark.parametrize(
    ("sizes", "options", "word"),
    [
        ([1], {}, "batch_size, a budget"),
        ([1], {"batch_size": 0}, "batch_size"),
        ([1], {"budget": -1}, "budget"),
        ([1], {"batch_size": 1, "rank": 1}, "rank"),
        ([1, -2], {"batch_size": 1}, r"sizes\[1\]"),
        ([1, math.nan], {"batch_size": 1}, r"sizes\[1\]"),
        ([[1], [1, 2]], {"batch_size": 1}, "per sample"),
        (["a"], {"batch_size": 1}, "per sample"),
    ],
)
def test_bad_arguments_are_named(sizes, options, word):
    with pytest.raises(ValueError, match=word):
        BucketBatchSampler(sizes, **options)


def test_ties_are_broken_by_index_so_that_every_machine_agrees():
    batches = list(BucketBatchSampler([5] * 400, batch_size=100, shuffle=False))
    assert sorted(batches) == [list(range(start, start + 100)) for start in range(0, 400, 100)]


@pytest.mark.parametrize("other", [sum, max])
def test_a_state_saved_under_another_cost_is_refused(other):
    sizes = np.random.default_rng(0).integers(1, [20, 200], (1000, 2))
    saving, loading, twin = (
        BucketBatchSampler(sizes, batch_size=32, cost=cost)
        for cost in (math.prod, other, math.prod)
    )
    batches = iter(saving)
    next(batches)
    with pytest.raises(ValueError, match="lose and repeat"):
        loading.load_state_dict(saving.state_dict())
    twin.load_state_dict(saving.state_dict())
    assert twin.state_dict() == saving.state_dict()
    assert list(twin) == list(batches)


@pytest.mark.parametrize("kind", [BucketBatchSampler, PackBatchSampler])
@pytest.mark.parametrize("world", [1, 2])
def test_a_sum_over_the_mean_batch_size_weighs_long_and_short_samples_alike(kind, world):
    sizes, is_long = [40, 400] * 200, np.array([0, 1] * 200)
    ranks = [kind(sizes, budget=4000, rank=rank, world_size=world) for rank in range(world)]
    batches = [batch for sampler in ranks for batch in sampler]
    weighed = [is_long[batch].sum() / ranks[0].mean_batch_size for batch in batches]
    assert np.mean(weighed) == pytest.approx(0.5)
    assert np.mean([is_long[batch].mean() for batch in batches]) > 0.8  # what a mean loss sees


def test_the_mean_batch_size_leaves_out_what_is_dropped():
    assert BucketBatchSampler(LENGTHS, batch_size=32, drop_last=True).mean_batch_size == 32

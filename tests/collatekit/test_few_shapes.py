"""`BucketBatchSampler(shapes=...)` with `Pad(shapes=...)`."""

import itertools
import json
import math
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from collatekit import BucketBatchSampler, Collate, CollateError, Pad

from .test_sampler import IMAGES, LENGTHS, indices, sizes_1d_or_2d

limits = st.sampled_from([{"batch_size": 2}, {"batch_size": 5}, {"budget": 300}])


def padded_shapes(sampler, sizes):
    """One epoch's batches, and the shapes that `Pad` really gives them."""
    pad = Pad(dims=tuple(range(len(sizes[0]))), shapes=sampler.shapes)
    batches = list(sampler)
    return batches, [pad([torch.ones(sizes[i]) for i in batch]).data.shape for batch in batches]


@given(sizes_1d_or_2d, limits, st.integers(1, 4), st.integers(1, 2), st.booleans())
def test_each_epoch_has_the_same_few_shapes_and_every_sample(sizes, limit, count, world, shuffle):
    sizes, options = sizes * world, {"world_size": world, "shuffle": shuffle, **limit}
    ranks = [BucketBatchSampler(sizes, shapes=count, rank=r, **options) for r in range(world)]
    epochs = []
    for _ in range(3):
        shares, shapes = zip(*(padded_shapes(sampler, sizes) for sampler in ranks), strict=True)
        assert indices(itertools.chain(*shares)) == list(range(len(sizes)))
        assert {len(share) for share in shares} == {len(ranks[0])}
        epochs.append(list(map(Counter, shapes)))
    assert epochs[0] == epochs[1] == epochs[2]
    met = set().union(*epochs[0])
    assert len(met) <= 2 * count
    assert {shape[1:] for shape in met} == set(ranks[0].shapes)
    assert all(0 < shape[0] <= limit.get("batch_size", math.inf) for shape in met)
    assert all(shape.numel() <= limit.get("budget", math.inf) for shape in met)


@pytest.mark.parametrize("limit", [{"batch_size": 32}, {"budget": 2**22}])
@pytest.mark.parametrize(
    ("mean", "spread", "bounds", "dims", "most"),
    [(5, 0.7, (8, 1024), 1, 0.19), (math.log(224), 0.3, (112, 448), 2, 0.35)],
)
def test_eight_shapes_leave_little_padding(mean, spread, bounds, dims, most, limit):
    sizes = np.random.default_rng(0).lognormal(mean, spread, (6000, dims)).clip(*bounds).astype(int)
    sampler, padded = BucketBatchSampler(sizes, shapes=8, **limit), 0
    for batch in sampler:
        holding = [shape for shape in sampler.shapes if (sizes[batch] <= shape).all()]
        padded += len(batch) * min(map(math.prod, holding))
    assert 1 - sizes.prod(1).sum() / padded <= most


def test_clusters_of_size_each_get_their_own_shape():
    sizes = [(4, 30), (30, 4), (9, 9), (8, 9)] * 5
    assert BucketBatchSampler(sizes, batch_size=4, shapes=3).shapes == [(9, 9), (4, 30), (30, 4)]
    assert len(BucketBatchSampler(sizes, batch_size=4, shapes=100).shapes) == 4
    assert list(BucketBatchSampler([], batch_size=4, shapes=3)) == []


def test_membership_changes_with_the_epoch_and_the_costliest_batch_opens_the_first():
    sampler = BucketBatchSampler(LENGTHS, batch_size=16, shapes=4)
    (first, shapes), second = padded_shapes(sampler, LENGTHS[:, None].tolist()), list(sampler)
    assert not set(map(frozenset, first)) & set(map(frozenset, second))
    assert shapes[0].numel() == max(shape.numel() for shape in shapes)


def test_drop_last_leaves_one_batch_size_and_drops_other_samples_each_epoch():
    sampler = BucketBatchSampler(LENGTHS, batch_size=32, shapes=4, drop_last=True)
    first, second = list(sampler), list(sampler)
    assert {len(batch) for batch in first} == {32}
    assert len(LENGTHS) - 4 * 32 < len(indices(first))
    assert indices(first) != indices(second)


def test_a_saved_state_resumes_in_mid_epoch_and_is_refused_with_other_shapes():
    sampler, resumed = (BucketBatchSampler(IMAGES, batch_size=64, shapes=4) for _ in range(2))
    batches = iter(sampler)
    next(batches)
    state = json.loads(json.dumps(sampler.state_dict()))
    resumed.load_state_dict(state)
    assert list(resumed) == list(batches)
    assert list(resumed) == list(sampler)
    for shapes in (None, 5):
        with pytest.raises(ValueError, match="other sizes or settings"):
            BucketBatchSampler(IMAGES, batch_size=64, shapes=shapes).load_state_dict(state)


def test_a_second_sampler_takes_the_shapes_of_the_first():
    shapes = BucketBatchSampler(LENGTHS, batch_size=8, shapes=3).shapes
    validation = BucketBatchSampler(LENGTHS[:50], batch_size=8, shapes=shapes, shuffle=False)
    _, met = padded_shapes(validation, LENGTHS[:, None].tolist())
    assert {shape[1:] for shape in met} == set(shapes)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("make", [list, torch.tensor, np.array])
def test_pad_takes_the_cheapest_shape_that_holds_the_batch(make, side):
    pad = pickle.loads(pickle.dumps(Pad(-1, side=side, shapes=[8, 2, 4])))
    batch = pad([make([5, 6, 7]), make([8])])
    rows = {"right": [[5, 6, 7, -1], [8, -1, -1, -1]], "left": [[-1, 5, 6, 7], [-1, -1, -1, 8]]}
    assert (batch.data.tolist(), batch.lengths.tolist()) == (rows[side], [3, 1])


def test_a_sample_that_fits_no_shape_is_named_with_the_largest():
    shapes, sizes = [(4, 4), (9, 6)], [(3, 3), (5, 7)]
    words = r"sample 1 has size \[5, 7\], which fits none of the shapes. The largest is \[9, 6\]"
    with pytest.raises(ValueError, match=words):
        BucketBatchSampler(sizes, batch_size=2, shapes=shapes)
    collate = Collate({"x": Pad(dims=(1, 2), shapes=shapes)})
    with pytest.raises(CollateError, match=f'field "x": {words}'):
        collate([{"x": torch.ones(3, *size)} for size in sizes])


def test_samples_that_fit_only_apart_are_refused_and_not_cut():
    with pytest.raises(CollateError, match=r"the batch has size \[9, 9\]"):
        Pad(dims=(0, 1), shapes=[(2, 9), (9, 2)])([torch.ones(2, 9), torch.ones(9, 2)])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Pad(shapes=8), "no list of padded sizes"),
        (lambda: Pad(shapes=[]), "no list of padded sizes"),
        (lambda: Pad(shapes=[2.5]), "whole number"),
        (lambda: Pad(dims=(0, 1), shapes=[4, 8]), "give 2 whole number"),
        (lambda: Pad(size=4, shapes=[4]), "None when shapes are given"),
        (lambda: BucketBatchSampler([1], batch_size=1, shapes=0), "shapes"),
        (lambda: BucketBatchSampler([1.5], batch_size=1, shapes=2), "whole numbers"),
    ],
)
def test_bad_arguments_are_named(build, words):
    with pytest.raises(ValueError, match=words):
        build()

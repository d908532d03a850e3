"""The other ways to batch agree with collate.py, and `check_invariance` with the lesson."""

from functools import partial

import pytest
import torch
from torch import nn

from collatekit import check_invariance
from sparse_tuples import broken
from sparse_tuples.collate import collate
from sparse_tuples.data import known_ids
from sparse_tuples.data.records import make_record
from sparse_tuples.fixed import forward, score
from sparse_tuples.model import BagRegressor
from sparse_tuples.same_size import SameSizeBatchSampler
from sparse_tuples.strategies import collate_as, make_collate
from tests.helpers import assert_batch_invariant

SIX = broken.six_records()
ODD = [
    make_record("test", ids, weights, [0.0] * 10)
    for ids, weights in [
        ([], []),
        ([0, 690], [0.5, 0.5]),  # 0 is the pad id too
        ([2**62 + 1, 9_000_000_000], [-2.0, 3e9]),
        ([690], [0.0]),
        ([], []),
    ]
]
UNSEEN = make_record("test", [2**62, 5], [1.0, 2.0], [0.0] * 10)


def fitted_model():
    model = BagRegressor(known_ids(SIX + ODD), targets=10, dropout=0).double()
    batch = collate(SIX + ODD)
    model.fit_scales(batch["scalars"], batch["target"])
    return model


def run(model, batch):
    return forward(model, {k: x.double() if x.is_floating_point() else x for k, x in batch.items()})


def test_records_of_the_same_size_stack_and_are_not_transposed():
    ids = collate_as("same-size", SIX[3:5])["ids"]
    assert ids.tolist() == [features[2] for features, _ in SIX[3:5]]


@pytest.mark.parametrize("strategy", ["pack", "pad", "same-size"])
def test_every_strategy_gives_a_record_what_it_gives_alone(strategy):
    model, records = fitted_model(), [*SIX, *ODD, UNSEEN]
    batches = [list(range(len(records)))]
    if strategy == "same-size":
        batches = list(SameSizeBatchSampler([features[0] for features, _ in records], 4))
    for indices in batches:
        together = run(model, collate_as(strategy, [records[i] for i in indices]))
        assert together.isfinite().all()
        assert_batch_invariant(
            model, together, [run(model, collate([records[i]]))[0] for i in indices]
        )


def test_the_mask_hides_whatever_the_padding_holds():
    model, batch = fitted_model(), collate_as("pad", SIX)
    expected, padding = run(model, batch), ~batch["mask"]
    batch["ids"][padding], batch["weights"][padding] = 690, torch.nan
    torch.testing.assert_close(run(model, batch), expected)


def test_constant_targets_are_left_out_of_r2():
    truth, guess = torch.tensor([[1.0, 5], [3, 5]]), torch.tensor([[1.0, 5], [2, 6]])
    assert score(guess, truth) == {"r2": 0.5, "mae": 0.5}


@pytest.mark.parametrize("records", [SIX + ODD, ODD[:1]])
def test_collatekit_equals_the_plain_collate(records):
    torch.testing.assert_close(collate_as("pack", records), collate(records), rtol=0, atol=0)


def test_check_invariance_names_the_mean_that_counts_the_padding():
    def forward(model, batch):
        return model["mean"](model["embedding"](batch[0][2].data).mT)

    model = nn.ModuleDict({"embedding": nn.Embedding(7000, 3), "mean": nn.AdaptiveAvgPool1d(1)})
    assert check_invariance(model, SIX, make_collate("pad"), forward=forward).layer == "mean"


@pytest.mark.parametrize("collate", [collate, partial(collate_as, "pad")])
def test_check_invariance_passes_the_fixed_model(collate):
    model = BagRegressor(known_ids(SIX), targets=10)
    report = check_invariance(model, SIX + ODD, collate, forward=forward)
    assert report.ok, report

"""Each error reproduced, then fixed."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from collatekit import Collate, Pack, check_invariance
from sparse_tuples import broken
from sparse_tuples.collate import collate
from sparse_tuples.data import known_ids
from sparse_tuples.data.records import make_record
from sparse_tuples.fixed import make_collate, to_inputs
from sparse_tuples.model import BagRegressor
from sparse_tuples.same_size import SameSizeBatchSampler
from sparse_tuples.scores import score
from tests.helpers import assert_batch_invariant, run_pasted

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
    inputs, _ = to_inputs(batch)
    return model(**tree_map(lambda x: x.double() if x.is_floating_point() else x, inputs))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (broken.default_collate, "each element in list of batch should be of equal size"),
        (broken.two_inputs, "stack expects each tensor to be equal size"),
        (broken.stack_tuples, "expected Tensor as element 0 in argument 0, but got tuple"),
        (broken.float64, "must have the same dtype"),
    ],
)
def test_the_error_is_reproduced(case, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        case()


def test_the_six_records_pack_into_float32_values_and_offsets():
    [batch] = DataLoader(SIX, batch_size=6, collate_fn=collate)
    assert batch["offsets"].tolist() == [0, 5, 12, 20, 29, 38, 48]
    assert batch["ids"][:5].tolist() == [1190, 1690, 3690, 2190, 690]
    assert {batch[name].dtype for name in ("scalars", "weights", "target")} == {torch.float32}


def test_two_inputs_are_packed_each_with_its_own_offsets():
    samples = [(torch.ones(3, 4), torch.ones(7, 2)), (torch.ones(5, 4), torch.ones(2, 2))]
    first, second = Collate({0: Pack(), 1: Pack()})(samples)
    assert (first.offsets.tolist(), second.offsets.tolist()) == ([0, 3, 8], [0, 7, 9])


def test_the_default_collate_transposes_id_lists():
    assert broken.transposed().wrong.tolist() == [5190, 5690]


def test_records_of_the_same_size_stack_and_are_not_transposed():
    inputs, _ = to_inputs(make_collate("same-size")(SIX[3:5]))
    assert inputs["ids"].tolist() == [features[2] for features, _ in SIX[3:5]]


def test_a_mean_silently_counts_the_padding():
    wrong, right = broken.padded_mean()
    assert (wrong - right).abs().max() > 1e-3


@pytest.mark.parametrize("strategy", ["pack", "pad", "same-size"])
def test_every_strategy_gives_a_record_what_it_gives_alone(strategy):
    model, records = fitted_model(), [*SIX, *ODD, UNSEEN]
    batches = [list(range(len(records)))]
    if strategy == "same-size":
        batches = list(SameSizeBatchSampler([features[0] for features, _ in records], 4))
    for indices in batches:
        together = run(model, make_collate(strategy)([records[i] for i in indices]))
        assert together.isfinite().all()
        assert_batch_invariant(
            model, together, [run(model, collate([records[i]]))[0] for i in indices]
        )


def test_the_mask_hides_whatever_the_padding_holds():
    model, batch = fitted_model(), make_collate("pad")(SIX)
    expected = run(model, batch)
    (_, _, ids, _, weights), _ = batch
    ids.data[~ids.mask], weights.data[~ids.mask] = 690, torch.nan
    torch.testing.assert_close(run(model, batch), expected)


def test_huge_ids_get_a_row_each_and_unseen_ids_get_none():
    model = BagRegressor(torch.tensor([2**62 + 1, 7, 9_000_000_000, 7]), targets=1)
    assert len(model.bag.weight) == 4
    ids = torch.tensor([7, 9_000_000_000, 2**62 + 1, 2**62, 0, 2**63 - 1])
    assert model.rows_of(ids).tolist() == [1, 2, 3, 0, 0, 0]


def test_constant_targets_are_predicted_exactly_and_left_out_of_r2():
    model, batch = BagRegressor(known_ids(SIX), targets=10), collate(SIX)
    model.fit_scales(batch["scalars"], batch["target"])
    inputs, target = to_inputs(batch)
    predictions = model(**inputs)
    assert torch.equal(predictions[:, 3], target[:, 3])
    assert model.losses(predictions, target).isfinite().all()
    truth, guess = torch.tensor([[1.0, 5], [3, 5]]), torch.tensor([[1.0, 5], [2, 6]])
    assert score(guess, truth) == {"r2": 0.5, "mae": 0.5}


@pytest.mark.parametrize("records", [SIX + ODD, ODD[:1]])
def test_collatekit_equals_the_plain_collate(records):
    kit, plain = to_inputs(make_collate("pack")(records)), to_inputs(collate(records))
    torch.testing.assert_close(kit, plain, rtol=0, atol=0)


@pytest.mark.parametrize("limit", [{"batch_size": 3}, {"budget": 6}])
def test_same_size_batches_hold_every_record_once(limit):
    sizes = [0, 2, 2, 9, 2, 0, 2, 2, 2, 2]
    sampler = SameSizeBatchSampler(sizes, **limit)
    batches = list(sampler)
    assert len(batches) == len(sampler) == 5
    assert sorted(i for batch in batches for i in batch) == list(range(10))
    assert all(len({sizes[i] for i in batch}) == 1 for batch in batches)
    assert list(sampler) != batches


def test_the_cost_of_each_form():
    expected = {"dense": 6 * 6630 * 4, "padded": 6 * 10 * 13, "packed": 48 * 12 + 7 * 8}
    assert broken.storage_bytes(SIX) == expected


def test_collate_and_model_train_when_pasted_into_an_empty_folder(tmp_path):
    program = """
import numpy as np, torch
from collate import collate
from model import BagRegressor
torch.manual_seed(0)
data = [((n, 9, list(range(n)), 0.5, np.ones(n)), np.array([n / 2])) for n in range(4)]
model, losses = BagRegressor(torch.arange(3), targets=1), []
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for batch in torch.utils.data.DataLoader(data * 20, 4, collate_fn=collate):
    target = batch.pop("target")
    loss = model.losses(model(**batch), target).mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step(); losses.append(loss.item())
print(losses)
"""
    history = run_pasted("sparse_tuples", tmp_path, program)
    assert history[-1] < history[0] / 2


def test_check_invariance_names_the_mean_that_counts_the_padding():
    def forward(model, batch):
        return model["mean"](model["embedding"](batch[0][2].data).mT)

    model = nn.ModuleDict({"embedding": nn.Embedding(7000, 3), "mean": nn.AdaptiveAvgPool1d(1)})
    assert check_invariance(model, SIX, make_collate("pad"), forward=forward).layer == "mean"


@pytest.mark.parametrize("collate", [collate, make_collate("pack"), make_collate("pad")])
def test_check_invariance_passes_the_fixed_model(collate):
    model = BagRegressor(known_ids(SIX), targets=10)
    report = check_invariance(model, SIX + ODD, collate, forward=lambda m, b: m(**to_inputs(b)[0]))
    assert report.ok, report

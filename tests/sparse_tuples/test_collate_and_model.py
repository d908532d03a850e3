"""The details of collate.py and model.py, which the lesson doesn't go into."""

import pytest
import torch

from sparse_tuples import broken
from sparse_tuples.collate import collate
from sparse_tuples.model import BagRegressor
from tests.helpers import run_pasted

SIX = broken.six_records()


def test_a_constant_target_is_predicted_exactly():
    batch = collate(SIX)
    target, model = batch.pop("target"), BagRegressor(batch["ids"], targets=10)
    model.fit_scales(batch["scalars"], target)
    predictions = model(**batch)
    assert torch.equal(predictions[:, 3], target[:, 3])
    assert model.losses(predictions, target).isfinite().all()


def test_huge_ids_get_a_row_each_and_unseen_ids_get_none():
    model = BagRegressor(torch.tensor([2**62 + 1, 7, 9_000_000_000, 7]), targets=1)
    assert len(model.bag.weight) == 4
    ids = torch.tensor([7, 9_000_000_000, 2**62 + 1, 2**62, 0, 2**63 - 1])
    assert model.rows_of(ids).tolist() == [1, 2, 3, 0, 0, 0]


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


def test_a_record_never_gets_its_neighbours_weight():
    records = [((2, 9, [7, 9], 0.6, weights), [1.0]) for weights in ([0.5, 0.2, 0.3], [1.0])]
    with pytest.raises(ValueError, match="one weight per id"):
        collate(records)

"""Two real processes, with the samplers and `MicroBatches` in loops of the user's own."""

import json
from itertools import chain

import pytest
import torch

from collatekit import Pad

from . import train_in_a_group as script
from .helpers import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("group")]  # so that it launches once

EVERY = list(range(len(script.DATASET)))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("group")
    torchrun(script.__name__, folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


@pytest.mark.parametrize("name", ["bucket", "pack", "stream"])
def test_batches_without_a_rank_are_refused_and_both_fixes_work(ranks, name):
    for rank in ranks:
        for error in rank[name]["errors"]:
            assert "needs rank= and world_size=" in error
        assert sorted(chain(*rank[name]["whole"])) == EVERY
    first, second = (rank[name]["share"] for rank in ranks)
    assert len(first) == len(second)
    assert sorted(chain(*first, *second)) == EVERY


def test_micro_batches_under_a_budget_alone_are_refused(ranks):
    assert all("needs parts=" in error for rank in ranks for error in rank["micro"]["errors"])


def test_micro_batches_under_ddp_train_as_one_process_does_on_whole_batches(ranks):
    model = script.new_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for start in range(0, len(EVERY), 12):
        optimizer.zero_grad()
        script.losses(model, Pad()(script.DATASET[start : start + 12])).mean().backward()
        optimizer.step()
    expected = [parameter.item() for parameter in model.parameters()]
    assert ranks[0]["weights"] == ranks[1]["weights"] == pytest.approx(expected, abs=1e-6)


def test_predict_and_the_doctor_need_no_rank(ranks):
    assert [(rank["predicted"], rank["problems"]) for rank in ranks] == [(len(EVERY), 0)] * 2

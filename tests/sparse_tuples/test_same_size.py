import json
import shutil
import subprocess
import sys

import pytest

from sparse_tuples.same_size import SameSizeBatchSampler
from tests.helpers import EXAMPLES, ROOT

SIZES = [0, 2, 2, 9, 2, 0, 2, 2, 2, 2]


@pytest.mark.parametrize("limit", [{"batch_size": 3}, {"budget": 6}])
@pytest.mark.parametrize(("world_size", "steps"), [(1, 5), (2, 3), (4, 2), (10, 1)])
def test_the_ranks_take_equal_steps_and_see_every_record_once(limit, world_size, steps):
    batches = []
    for rank in range(world_size):
        sampler = SameSizeBatchSampler(SIZES, **limit, rank=rank, world_size=world_size)
        share = list(sampler)
        assert len(share) == len(sampler) == steps
        batches += share
    assert sorted(index for batch in batches for index in batch) == list(range(10))
    assert all(len({SIZES[index] for index in batch}) == 1 for batch in batches)
    assert max(map(len, batches)) <= 3


def test_each_loop_is_a_new_epoch_and_set_epoch_brings_one_back():
    sampler = SameSizeBatchSampler(SIZES, batch_size=3)
    first, second = list(sampler), list(sampler)
    assert first != second
    sampler.set_epoch(1)
    assert list(sampler) == second


def test_a_stored_run_resumes_with_the_batches_that_its_release_gave():
    sampler = SameSizeBatchSampler(SIZES, budget=6, seed=7, rank=1, world_size=2)
    sampler.set_epoch(3)
    assert list(sampler) == [[4], [8], [2, 6]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either batch_size or budget"),
        ({"batch_size": 3, "budget": 6}, "either batch_size or budget"),
        ({"batch_size": 1, "world_size": 3}, "10 records can't give 3 processes"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        SameSizeBatchSampler(SIZES, **settings)


def test_it_serves_a_dataloader_when_pasted_into_an_empty_folder(tmp_path):
    shutil.copy(ROOT / "sparse_tuples" / "same_size.py", tmp_path)
    program = f"""
import sys
sys.modules.update(dict.fromkeys({[*EXAMPLES, "collatekit", "examplekit"]}))
import torch
from same_size import SameSizeBatchSampler
dataset = [torch.full((size,), index) for index, size in enumerate([2, 1, 2, 3, 1])]
sampler = SameSizeBatchSampler([len(ids) for ids in dataset], batch_size=32)
loader = torch.utils.data.DataLoader(dataset, batch_sampler=sampler)
print(sorted(sorted(batch.tolist()) for batch in loader))
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    assert json.loads(output) == [[[0, 0], [2, 2]], [[1], [4]], [[3, 3, 3]]]

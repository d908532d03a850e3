"""The real Lightning, Accelerate and torchdata, and torch's own workers and compiler."""

import importlib
import json
from itertools import chain

import pytest
import torch
from torch.utils.data import DataLoader

from collatekit import BucketBatchSampler, Collate, Pack, Pad
from tests.collatekit.helpers import slow

from .helpers import torchrun

EVERY = list(range(53))
SIZES = [1 + index * 7 % 20 for index in EVERY]


@pytest.fixture
def script():
    pytest.importorskip("lightning")
    pytest.importorskip("accelerate")
    return importlib.import_module("tests.ranks.train_with_libraries")


def test_both_libraries_move_padded_and_packed_batches(script):
    batch = next(iter(script.loader()))
    moves = script.Module().transfer_batch_to_device, script.accelerate.utils.send_to_device
    for moved in (moves[0](batch, torch.device("meta"), 0), moves[1](batch, torch.device("meta"))):
        assert all(x.is_meta for x in (moved["x"].data, moved["y"].values, moved["y"].offsets))
        assert moved["x"].lengths.tolist() == batch["x"].lengths.tolist()


@pytest.mark.filterwarnings("ignore")
def test_lightning_reshuffles_and_validates_every_epoch(script):
    module = script.Module()
    script.fit(module)
    assert [sorted(seen) for seen in module.seen["validation"].values()] == [EVERY] * 4
    assert len({tuple(seen) for seen in module.seen["train"].values()}) == 4


@pytest.mark.parametrize("workers", [0, *slow(1)])
@pytest.mark.parametrize("saved", ["after an epoch", "after validation", "last step", "mid-epoch"])
@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_with_the_next_batch(script, tmp_path, saved, workers):
    twin = BucketBatchSampler(SIZES, budget=60)
    batches = [batch for _ in range(4) for batch in twin]
    steps = 2 * len(twin) + (3 if saved == "mid-epoch" else 0)
    when = {"every_n_train_steps": steps}
    if saved.startswith("after"):
        when = {"save_on_train_epoch_end": saved == "after an epoch"}
    saving = script.lightning.pytorch.callbacks.ModelCheckpoint(
        tmp_path, "{step}", save_top_k=-1, **when
    )
    script.fit(script.Module(workers), epochs=3, callbacks=[saving])
    resumed = script.Module(workers)
    script.fit(resumed, checkpoint=tmp_path / f"step={steps}.ckpt")
    assert list(chain(*resumed.seen["train"].values())) == list(chain(*batches[steps:]))


@pytest.mark.filterwarnings("ignore")
def test_a_state_under_accelerates_loader_loses_nothing_though_it_reads_a_batch_ahead(script):
    accelerator = script.accelerate.Accelerator(cpu=True)
    sampler, resumed = (BucketBatchSampler(SIZES, batch_size=8) for _ in range(2))
    seen = []
    for batch in accelerator.prepare(DataLoader(EVERY, batch_sampler=sampler)):
        seen += batch.tolist()
        resumed.load_state_dict(sampler.state_dict())
        assert sorted({*seen, *chain(*resumed)}) == EVERY
    assert sorted(seen) == EVERY


def test_accelerate_reshuffles(script):
    first, second = script.prepared_by_accelerate()
    assert first != second
    assert sorted(index for batch in second for index in batch) == EVERY


@pytest.mark.slow
def test_with_two_processes_neither_library_loses_a_sample(script, tmp_path):
    torchrun(script.__name__, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for way in ("prepared", "even"):
        for epoch in (0, 1):
            assert sorted(i for rank in ranks for batch in rank[way][epoch] for i in batch) == EVERY
        assert ranks[0][way][0] != ranks[0][way][1]
    assert len(ranks[0]["even"][0]) == len(ranks[1]["even"][0])
    assert sorted(ranks[0]["gathered"]) == sorted(ranks[1]["gathered"]) == EVERY
    for split in ("train", "validation"):
        for epoch in "0123":
            assert sorted(ranks[0][split][epoch] + ranks[1][split][epoch]) == EVERY
    assert ranks[0]["train"]["0"] != ranks[0]["train"]["1"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("drawn", [3, 7, None])  # mid-epoch, on the last batch, and after the loop
@pytest.mark.filterwarnings("ignore")
def test_a_stateful_loader_resumes_where_it_stopped(workers, drawn):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    def loader():
        sampler = BucketBatchSampler(SIZES, batch_size=8)
        return stateful.StatefulDataLoader(
            EVERY, batch_sampler=sampler, collate_fn=list, num_workers=workers
        )

    twin, stopped, resumed = BucketBatchSampler(SIZES, batch_size=8), loader(), loader()
    expected = [batch for _ in range(4) for batch in twin]
    seen = list(stopped)
    for count, batch in enumerate(stopped, 1):
        seen.append(batch)
        if count == drawn:
            break
    resumed.load_state_dict(stopped.state_dict())
    seen += [batch for _ in range(2) for batch in resumed]
    assert seen == expected[: 28 if drawn is None else 21]


def test_persistent_workers_see_the_same_epochs():
    sampler, twin = (BucketBatchSampler(SIZES, budget=60) for _ in range(2))
    loader = DataLoader(
        EVERY, batch_sampler=sampler, collate_fn=list, num_workers=2, persistent_workers=True
    )
    assert [list(loader) for _ in range(3)] == [list(twin) for _ in range(3)]
    assert loader.batch_size is None


def test_a_padded_batch_of_a_fixed_size_compiles_once():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def mean(batch):
        return (batch["x"].data * batch["x"].mask).sum(1) / batch["x"].lengths + batch[
            "y"
        ].values.sum()

    compiled = torch.compile(mean, backend=backend, fullgraph=True)
    collate = Collate({"x": Pad(9.0, size=8), "y": Pack()})
    for lengths in [(1, 5), (8, 2), (3, 3)]:
        batch = collate([{"x": torch.full((n,), float(n)), "y": [0.0]} for n in lengths])
        assert compiled(batch).tolist() == list(lengths)
    assert len(graphs) == 1


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore")
def test_a_stateful_loader_resumes_from_a_state_that_holds_only_the_samplers_own(workers):
    """Stored states may lack the iterator's part."""
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    class WithoutIteratorState(BucketBatchSampler):
        def __iter__(self):
            yield from super().__iter__()

        def state_dict(self):
            return self._state_at(self._epoch, self._position)

    def loader(kind):
        return stateful.StatefulDataLoader(
            EVERY, batch_sampler=kind(SIZES, batch_size=8), collate_fn=list, num_workers=workers
        )

    stopped, resumed = loader(WithoutIteratorState), loader(BucketBatchSampler)
    first = next(iter(stopped))
    resumed.load_state_dict(stopped.state_dict())
    assert [first, *resumed] == list(BucketBatchSampler(SIZES, batch_size=8))

import itertools
import pickle
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from collatekit import BucketStream, Pad

from .helpers import raises

SAMPLES = [[index] * (1 + index * 7 % 20) for index in range(200)]


class SharedOut(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(SAMPLES[worker.id :: worker.num_workers] if worker else SAMPLES)


@given(
    st.integers(0, 200), st.integers(8, 70), st.sampled_from([{"batch_size": 4}, {"budget": 50}])
)
def test_every_sample_comes_once_within_the_limit(count, buffer, limit):
    batches = list(BucketStream(SAMPLES[:count], len, buffer=buffer, **limit))
    assert sorted(sample for batch in batches for sample in batch) == SAMPLES[:count]
    if "budget" in limit:
        assert all(len(batch) * max(map(len, batch)) <= 50 for batch in batches)
    elif count > 1:
        assert all(2 <= len(batch) <= 4 for batch in batches)
        assert len(batches) == -(-count // 4)


def test_an_endless_stream_is_read_a_buffer_at_a_time():
    counter, yielded = itertools.count(), 0
    for batch in itertools.islice(
        BucketStream(counter, lambda n: n % 9, batch_size=5, buffer=50), 40
    ):
        yielded += len(batch)
    assert yielded == 200
    assert next(counter) <= yielded + 50


def test_batches_are_of_similar_size():
    batches = list(BucketStream(SAMPLES, len, batch_size=5, buffer=100))
    padded = sum(len(batch) * max(map(len, batch)) for batch in batches)
    assert padded < 1.1 * sum(map(len, SAMPLES))


def test_epochs_differ_and_follow_the_seed():
    stream, twin = (BucketStream(SAMPLES, len, batch_size=5) for _ in range(2))
    first, second = list(stream), list(stream)
    twin.set_epoch(1)
    assert first != second == list(twin)


@pytest.mark.parametrize("source", [SAMPLES, SharedOut()])
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_neither_repeat_samples_nor_epochs(source, persistent):
    stream = BucketStream(source, len, batch_size=8, buffer=64)
    loader = DataLoader(
        stream, None, collate_fn=Pad(), num_workers=2, persistent_workers=persistent
    )
    first, second = (torch.cat([batch.data[:, 0] for batch in loader]).tolist() for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(200))
    assert first != second


def test_a_used_up_iterator_and_a_buffer_below_a_batch_are_refused():
    stream = BucketStream(iter(SAMPLES), len, batch_size=8)
    assert len(list(stream)) == 25
    with pytest.raises(ValueError, match="used up"):
        list(stream)
    with pytest.raises(ValueError, match="buffer"):
        BucketStream(SAMPLES, len, batch_size=8, buffer=4)


class Shuffled:
    def __iter__(self):
        return iter(random.sample(SAMPLES, len(SAMPLES)))


def in_two_workers(stream, **options):
    return DataLoader(stream, None, collate_fn=list, num_workers=2, **options)


@pytest.mark.parametrize("wrap", [lambda file: file, lambda file: (line for line in file)])
def test_workers_read_each_line_of_an_open_file_once_and_refuse_a_second_pass(tmp_path, wrap):
    lines = [f"{n} {'x' * (n % 40)}\n" for n in range(5000)]
    (tmp_path / "lines").write_text("".join(lines))
    with (tmp_path / "lines").open() as file:
        loader = in_two_workers(BucketStream(wrap(file), len, budget=4000))
        assert sorted(itertools.chain(*loader)) == sorted(lines)
        with raises(ValueError, match="used up"):
            list(loader)


@pytest.mark.parametrize("make", [Shuffled, lambda: (sample for sample in SAMPLES)])
def test_workers_give_each_sample_once_in_every_epoch_whatever_the_sources_order(make):
    loader = in_two_workers(BucketStream(make(), len, batch_size=8))
    assert [sorted(itertools.chain(*loader)) for _ in range(2)] == [SAMPLES] * 2


def test_set_epoch_reaches_persistent_workers():
    stream = pickle.loads(pickle.dumps(BucketStream(SAMPLES, len, batch_size=8)))
    lasting, fresh = in_two_workers(stream, persistent_workers=True), in_two_workers(stream)
    orders = []
    for epoch in (0, 5, 0):
        stream.set_epoch(epoch)
        orders.append(list(lasting))
        assert orders[-1] == list(fresh)
    assert orders[0] == orders[2] != orders[1]


@given(
    st.integers(3, 200),
    st.integers(24, 70),
    st.sampled_from([{"batch_size": 4}, {"budget": 50}]),
    st.integers(2, 3),
)
def test_ranks_take_equal_steps_and_share_out_every_sample(count, buffer, limit, world):
    shares = [
        list(BucketStream(SAMPLES[:count], len, buffer=buffer, rank=r, world_size=world, **limit))
        for r in range(world)
    ]
    assert len({len(share) for share in shares}) == 1
    assert sorted(x for share in shares for batch in share for x in batch) == SAMPLES[:count]


@pytest.mark.parametrize("source", [SAMPLES, SharedOut()])
def test_ranks_agree_on_the_batches_though_their_workers_have_other_seeds(source):
    loaders = [
        in_two_workers(BucketStream(source, len, budget=50, buffer=64, rank=rank, world_size=2))
        for rank in (0, 1)
    ]
    epochs = [[list(loader) for loader in loaders] for _ in range(2)]
    for first, second in epochs:
        assert len(first) == len(second)
        assert sorted(itertools.chain(*first, *second)) == SAMPLES
    assert epochs[0] != epochs[1]


def test_an_end_that_cannot_go_round_the_ranks_is_refused():
    with pytest.raises(ValueError, match="last 3 samples of this BucketStream"):
        list(BucketStream(SAMPLES[:3], len, batch_size=1, rank=0, world_size=2))

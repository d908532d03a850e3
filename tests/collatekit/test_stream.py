import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from collatekit import BucketStream, Pad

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

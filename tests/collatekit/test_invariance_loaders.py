"""`check_invariance` on a `DataLoader`, in place of samples and a collate function."""

import random

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler

from collatekit import BucketBatchSampler, BucketStream, check_invariance

SAMPLES = [torch.arange(1, n + 1) for n in (3, 7, 2, 5, 9, 4, 4, 6)]


class Huge(Dataset):
    def __init__(self):
        self.read = []

    def __len__(self):
        return 10**15

    def __getitem__(self, index):
        self.read.append(index)
        return SAMPLES[index % len(SAMPLES)]


class Shuffling(IterableDataset):
    def __init__(self, samples):
        self.samples, self.generator = samples, random.Random(0)

    def __iter__(self):
        return iter(self.generator.sample(list(self.samples), len(SAMPLES)))


def check(loader, pool=torch.sum, *collate):
    net = nn.Embedding(10, 3, padding_idx=0)
    return check_invariance(net, loader, *collate, forward=lambda net, ids: pool(net(ids), 0))


def shuffled():
    generator = torch.Generator().manual_seed(0)
    return DataLoader(SAMPLES, 2, shuffle=True, generator=generator, collate_fn=pad_sequence)


def bucketed():
    sampler = BucketBatchSampler(list(map(len, SAMPLES)), batch_size=2)
    return DataLoader(SAMPLES, batch_sampler=sampler, collate_fn=pad_sequence)


def streamed():
    return DataLoader(Shuffling(SAMPLES), 2, collate_fn=pad_sequence)


def streamed_in_buckets():
    stream = BucketStream(Shuffling(SAMPLES), len, batch_size=2)
    return DataLoader(stream, batch_size=None, collate_fn=pad_sequence)


@pytest.mark.parametrize("make", [shuffled, bucketed, streamed, streamed_in_buckets])
def test_a_loader_is_checked_and_then_gives_the_batches_that_it_would_have_given(make):
    loader = make()
    assert check(loader).ok
    assert "The operation is mean" in str(check(loader, torch.mean))
    torch.testing.assert_close(list(loader), list(make()))


def test_only_a_few_samples_are_read_however_many_there_are():
    dataset = Huge()
    assert check(DataLoader(dataset, 64, collate_fn=pad_sequence)).ok
    assert len(dataset.read) == 32


def test_only_a_subsets_samples_are_read():
    dataset, sampler = Huge(), SubsetRandomSampler([1, 4, 10])
    assert check(DataLoader(dataset, 2, sampler=sampler, collate_fn=pad_sequence)).ok
    assert sorted(dataset.read) == [1, 4, 10]


@pytest.mark.parametrize("batch_size", [2, None])
def test_a_collate_function_that_is_given_replaces_the_loaders(batch_size):
    assert check(DataLoader(SAMPLES, batch_size), torch.sum, pad_sequence).ok


def test_a_stream_that_lasts_one_pass_is_refused_and_not_read():
    samples = iter(SAMPLES)
    with pytest.raises(ValueError, match=r"would use up.*\nFix: pass a list"):
        check(DataLoader(Shuffling(samples), 2, collate_fn=pad_sequence))
    assert len(list(samples)) == len(SAMPLES)


def test_a_dataset_of_whole_batches_is_refused():
    with pytest.raises(ValueError, match="batch_size=None"):
        check(DataLoader([pad_sequence(SAMPLES)], batch_size=None))


def test_samples_need_a_collate_function():
    with pytest.raises(TypeError, match="needs a collate function"):
        check(SAMPLES)

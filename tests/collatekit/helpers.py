import collections
import dataclasses

import pytest
import torch
from torch.utils.data import DataLoader

from collatekit import CollateError

Row = collections.namedtuple("Row", "ids label")


@dataclasses.dataclass(frozen=True)
class Item:
    ids: object
    label: object


class Encoding(collections.UserDict):
    pass


def assert_tensor(actual, expected, dtype):
    assert actual.dtype == dtype
    assert actual.tolist() == expected


def assert_refused(collate, samples, *words):
    """The samples are refused in both orders, and the first message holds every word."""
    with pytest.raises(CollateError):
        collate(samples[::-1])
    with pytest.raises(CollateError) as caught:
        collate(samples)
    for word in (*words, "Fix:"):
        assert word in str(caught.value)


def load(samples, collate, **options):
    """All the samples as one batch, through a real DataLoader."""
    [batch] = DataLoader(samples, batch_size=len(samples), collate_fn=collate, **options)
    return batch


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        for left, right in zip(actual, expected, strict=True):
            assert_same(left, right)
    else:
        assert actual == expected

import collections
import dataclasses
import traceback
from contextlib import contextmanager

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


def slow(*cases):
    """Cases of one parameter that only `make test-all` runs, as in `[1, *slow(2, 3)]`."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def slow_except(names, *quick):
    """The names of a table's cases, of which `make test` runs only the `quick` ones."""
    return [*quick, *slow(*(name for name in names if name not in quick))]


def assert_tensor(actual, expected, dtype):
    assert actual.dtype == dtype
    assert actual.tolist() == expected


@contextmanager
def raises(kind, match=None):
    """`pytest.raises` for an error from a worker, which must not keep the loader's iterator alive.

    Left to the garbage collector, each of its workers would hold a later test up for 5 seconds.
    """
    with pytest.raises(kind, match=match) as caught:
        yield caught
    traceback.clear_frames(caught.tb)


def assert_refused(collate, samples, *words):
    """The samples are refused in both orders, and the first message holds every word."""
    with raises(CollateError):
        collate(samples[::-1])
    with raises(CollateError) as caught:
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

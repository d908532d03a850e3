"""A write to one position in each row, as wav2vec2 makes when it is given a mask."""

import pytest
import torch
from torch import nn

from collatekit import UnsupportedOperation, masked

from .helpers import Model, assert_exact_in_time, pad_time, sequences


def writing(place, value):
    def forward(m, x):
        x = m.linear(x)
        lengths = torch.ones_like(x[..., 0], dtype=torch.long).sum(1)
        x[torch.arange(x.size(0)), place(lengths)] = value(x)
        return x.cumsum(1)

    return Model(forward, linear=nn.Linear(4, 4))


@pytest.mark.parametrize("place", [lambda n: n - 1, lambda n: n // 2, lambda n: n * 0 - 2])
@pytest.mark.parametrize("value", [lambda x: 3, lambda x: x.mean(1)])
@pytest.mark.parametrize("lengths", [(5, 2, 7, 4), (3, 3), (4,)])
def test_each_row_is_written_as_it_is_alone(place, value, lengths):
    assert_exact_in_time(writing(place, value), sequences(lengths))


def test_a_write_past_the_end_of_a_sample_fails_as_it_does_alone():
    with pytest.raises((UnsupportedOperation, IndexError)):
        masked(writing(lambda n: n * 0 + 3, lambda x: 1))(pad_time(sequences()))

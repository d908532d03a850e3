"""`Padded.from_lengths` and `Padded.from_mask`, for a batch that someone else has padded."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from collatekit import CollateError, Padded

LENGTHS = [3, 0, 5, 1]
IDS = torch.tensor([[5, 6, 7], [8, 0, 0]])


def padded(side="right"):
    samples = [torch.randn(length, 2) for length in LENGTHS]
    data = pad_sequence(samples, batch_first=True, padding_value=torch.nan, padding_side=side)
    return samples, data


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, torch.FloatTensor, torch.IntTensor])
def test_lengths_give_the_samples_back(side, kind):
    samples, data = padded(side)
    batch = Padded.from_lengths(data, kind(LENGTHS), side=side)
    assert batch.data is data
    assert batch.sizes.dtype == torch.int64
    torch.testing.assert_close(batch.unbind(), samples)


@pytest.mark.parametrize("dim", [2, -1])
def test_dim_counts_in_the_data(dim):
    samples, data = padded()
    batch = Padded.from_lengths(data.mT, LENGTHS, dim=dim)
    torch.testing.assert_close(batch.unbind(), [sample.T for sample in samples])


def test_a_later_change_to_the_lengths_does_not_reach_the_batch():
    lengths = torch.tensor([3, 1])
    batch = Padded.from_lengths(IDS, lengths)
    lengths -= 1
    assert batch.lengths.tolist() == [3, 1]


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3, 1, 2], {}, "one length for each sample"),
        ([4, 1], {}, "sample 0 has the length 4"),
        ([3, -1], {}, "sample 1 has the length -1"),
        ([1.0, 0.33], {}, "no whole numbers"),
        ([2, 1], {"dim": 0}, "put the batch in dim 0"),
        ([2, 1], {"dim": -2}, "put the batch in dim 0"),
        ([2, 1], {"dim": 2}, "dim 2 can't be the padded dim"),
        ([2, 1], {"side": "both"}, 'use "right" or "left"'),
    ],
)
def test_lengths_that_do_not_fit_are_refused(lengths, options, message):
    with pytest.raises(CollateError, match=message):
        Padded.from_lengths(IDS, lengths, **options)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_a_mask_gives_the_samples_and_the_side(side, dtype):
    samples, data = padded(side)
    batch = Padded.from_mask(data, data[..., 0].isfinite().to(dtype))
    assert batch.data is data
    assert batch.side == side
    torch.testing.assert_close(batch.unbind(), samples)


def test_a_pixel_mask_gives_the_images():
    data, mask = torch.randn(2, 3, 4, 5), torch.zeros(2, 4, 5)
    mask[0, :4, :2] = mask[1, :1, :5] = 1
    images = [data[0, :, :4, :2], data[1, :, :1, :5]]
    torch.testing.assert_close(Padded.from_mask(data, mask).unbind(), images)
    mask[0, 3, 1] = 0
    with pytest.raises(CollateError, match="sample 0 has a hole"):
        Padded.from_mask(data, mask)


def test_a_mask_that_fits_in_two_ways_asks_for_dims():
    data = torch.randn(2, 3, 3)
    with pytest.raises(CollateError, match=r"dims=\(1,\) or dims=\(2,\)"):
        Padded.from_mask(data, IDS != 0)
    for dims in (2, (2,), [-1]):
        assert torch.equal(Padded.from_mask(data, IDS != 0, dims=dims).unbind()[1], data[1, :, :1])


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        ([[1, 1, 1], [1, 0, 1]], {}, "sample 1 has a hole"),
        ([[0, 1, 0], [1, 0, 0]], {}, "sample 0 has a hole, or padding on both sides"),
        ([[0, 1, 1], [1, 0, 0]], {}, "sample 1 is padded on the right, and sample 0 on the left"),
        ([[0, 0, 0], [0, -torch.inf, -torch.inf]], {}, "the mask holds -inf"),
        ([[1, 1, 2], [1, 0, 0]], {}, "the mask holds 2"),
        ([[1, 1], [1, 0]], {}, r"the mask is \[2, 2\], and the data is \[2, 3\]"),
        ([[1, 1, 1]], {}, "has the batch dim"),
        ([[1, 1, 1], [1, 0, 0]], {"dims": (0,)}, "put the batch in dim 0"),
    ],
)
def test_a_mask_that_shows_no_padding_is_refused(mask, options, message):
    with pytest.raises(CollateError, match=message):
        Padded.from_mask(IDS, torch.tensor(mask), **options)

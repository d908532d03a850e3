"""Each case of broken.py fails and is fixed. Then model.py passes where the naive layers failed."""

from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from image_variable_size import broken
from image_variable_size.collate import collate
from image_variable_size.model import MaskedBlock, MaskedConvNet, MaskedGroupNorm, pixel_mask
from tests.helpers import assert_batch_invariant

pytestmark = pytest.mark.lesson


def two_samples():
    """Those of broken.py, in float64, so that even a small leak shows."""
    return [{**sample, "x": sample["x"].double()} for sample in broken.two_samples()]


def alone(sample):
    return sample["x"].permute(2, 1, 0)[None]  # [1, C, H, W]


def with_random_biases(model):
    """Fresh norms have zero biases, which would hide a missing mask."""
    for module in model.modules():
        if isinstance(module, nn.GroupNorm):
            nn.init.normal_(module.bias)
    return model.double()


def test_the_default_collate_cannot_stack_two_sizes_so_we_pad(reproduce_and_fix):
    reproduce_and_fix(broken.default_collate)


def test_a_worker_gives_another_message_and_takes_the_same_fix(reproduce_and_fix):
    reproduce_and_fix(broken.in_a_worker)


def test_a_convolution_refuses_a_list_and_takes_the_padded_batch(reproduce_and_fix):
    reproduce_and_fix(broken.list_of_images)


def test_a_convolution_refuses_channels_last_until_they_are_permuted(reproduce_and_fix):
    reproduce_and_fix(broken.channels_last)

    large, small = two_samples()
    expected = torch.cat([alone(large), F.pad(alone(small), (0, 40 - 18, 0, 32 - 24))])
    assert torch.equal(collate([large, small])["x"], expected)


def test_padding_leaks_through_two_convolutions_unless_it_is_zeroed(reproduce_and_fix):
    reproduce_and_fix(broken.padded_convolution)

    large, small = two_samples()
    batch = collate([large, small])
    blocks = with_random_biases(nn.ModuleList([MaskedBlock(128, 8, stride=2), MaskedBlock(8, 8)]))
    in_batch, sizes, expected = batch["x"], batch["sizes"], alone(small)
    for block in blocks:
        in_batch, sizes = block(in_batch, sizes)
        expected = F.group_norm(block.conv(expected), 8, block.norm.weight, block.norm.bias).relu()
    assert_batch_invariant(blocks, [in_batch[1, :, :12, :9]], expected)


def test_pooling_takes_in_the_padding_unless_it_is_masked(reproduce_and_fix):
    reproduce_and_fix(broken.padded_pooling)

    samples, model = two_samples(), with_random_biases(MaskedConvNet(128, classes=3))
    batch = collate(samples)
    expected = [model(alone(sample))[0] for sample in samples]
    assert_batch_invariant(model, model(batch["x"], batch["sizes"]), expected)


def test_a_norms_statistics_take_in_the_padding_unless_it_is_masked(reproduce_and_fix):
    reproduce_and_fix(broken.padded_batchnorm)

    large, small = two_samples()
    batch, norm = collate([large, small]), with_random_biases(MaskedGroupNorm(8, 128))
    in_batch = norm(batch["x"], pixel_mask(batch["sizes"], batch["x"]))
    expected = F.group_norm(alone(small), 8, norm.weight, norm.bias)
    assert_batch_invariant(norm, [in_batch[1, :, :24, :18]], expected)


def test_batchnorm_trains_one_image_otherwise_than_it_tests_and_groupnorm_does_not(
    reproduce_and_fix,
):
    reproduce_and_fix(broken.batchnorm_one_at_a_time)

    _, dark = two_samples()
    bright = {**dark, "x": dark["x"] + 1}
    model = with_random_biases(MaskedConvNet(128, classes=3))
    in_training = [model.train()(alone(sample))[0] for sample in (dark, bright)]
    batch = collate([dark, bright])
    assert_batch_invariant(model, model.eval()(batch["x"], batch["sizes"]), in_training)


def test_an_image_gives_the_same_in_a_batch_as_alone():
    """All together: with collate.py and model.py, an image gives the same logits and gradients in
    a batch as alone, from 1×1 pixels up, and whatever the padding holds."""
    sizes = [(1, 1), (7, 30), (33, 18), (16, 16), (2, 9)]
    # With as many channels as images, a mask could broadcast over the wrong dim.
    for channels, filling in product([128, len(sizes)], [0, 1e6, torch.nan]):
        model = with_random_biases(MaskedConvNet(channels, classes=3))
        samples = [{"x": torch.rand(w, h, channels).double(), "y": 0} for w, h in sizes]
        batch = collate(samples)
        for image, (width, height) in zip(batch["x"], sizes, strict=True):
            image[:, height:] = filling
            image[:, :, width:] = filling
        expected = [model(alone(sample))[0] for sample in samples]
        assert_batch_invariant(model, model(batch["x"], batch["sizes"]), expected)

"""The other ways to batch agree with collate.py, and `check_invariance` with the lesson."""

import pytest
import torch
from torch import nn

from collatekit import check_invariance
from image_variable_size.collate import collate
from image_variable_size.fixed import loss
from image_variable_size.model import MaskedConvNet
from image_variable_size.stock import StockNet
from image_variable_size.strategies import one_at_a_time, pad_with_collatekit, resize_all
from tests.helpers import TOLERANCE, assert_batch_invariant

SIZES = [(1, 1), (7, 30), (33, 18), (16, 16), (2, 9)]


def samples(channels=128):
    return [{"x": torch.rand(w, h, channels).double(), "y": w % 3} for w, h in SIZES]


def unusual_model(channels=128):
    """Fresh norms have zero biases, which would hide a missing mask."""
    model = MaskedConvNet(channels, classes=3).double()
    for module in model.modules():
        if isinstance(module, nn.GroupNorm):
            nn.init.normal_(module.bias)
    return model


def test_one_image_at_a_time_adds_up_to_the_padded_batchs_gradient():
    model, images, gradients = unusual_model(), samples(), []
    for parts in ([collate(images)], one_at_a_time(images)):
        model.zero_grad()
        for part in parts:
            loss(model, part)[0].backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    assert len(parts) == len(images)
    torch.testing.assert_close(*gradients, **TOLERANCE)


def test_a_resized_image_gives_the_same_in_a_batch_as_alone():
    model, images = unusual_model(), samples()
    batch = resize_all(images, 20)
    alone = [model(resize_all([image], 20)["x"])[0] for image in images]
    assert_batch_invariant(model, model(batch["x"], batch["sizes"]), alone)


def test_collatekit_equals_the_plain_collate():
    images = samples()
    batch = {key: torch.as_tensor(value) for key, value in pad_with_collatekit(images).items()}
    torch.testing.assert_close(batch, collate(images), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("layers", "culprit"),
    [
        ([nn.Conv2d(128, 8, 3, padding=1), nn.Conv2d(8, 3, 3, padding=1)], "1"),
        ([nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 3)], "1"),
        ([nn.Conv2d(128, 8, 1), nn.ReLU(), nn.BatchNorm2d(8)], "2"),
    ],
)
def test_check_invariance_names_the_layer_that_reads_the_padding(layers, culprit):
    net = nn.Sequential(*layers)
    assert (
        check_invariance(net, samples(), collate, forward=lambda m, b: m(b["x"])).layer == culprit
    )


@pytest.mark.parametrize("name", [None, "shufflenet_v2_x0_5"])
def test_check_invariance_passes_the_fixed_models(name):
    model = StockNet(name, 128, 3) if name else MaskedConvNet(128, 3)
    report = check_invariance(model, samples(), collate, forward=lambda m, b: m(b["x"], b["sizes"]))
    assert report.ok, report

"""Each error reproduced, then fixed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from collatekit import check_invariance
from image_variable_size import broken
from image_variable_size.collate import collate
from image_variable_size.fixed import loss, make_collate, to_inputs
from image_variable_size.model import MaskedConvNet, MaskedGroupNorm, average_to_grid, pixel_mask
from image_variable_size.stock import make_model
from tests.helpers import TOLERANCE, assert_batch_invariant, run_pasted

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


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (broken.default_collate, "stack expects each tensor to be equal size"),
        (broken.in_a_worker, "Trying to resize storage that is not resizable"),
        (broken.list_of_images, r"conv2d\(\) received an invalid combination of arguments"),
        (broken.channels_last, "to have 128 channels, but got 40"),
    ],
)
def test_the_error_is_reproduced(case, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        case()


@pytest.mark.parametrize("workers", [0, 1])
def test_the_same_samples_pass_through_the_fixed_collate_and_model(workers):
    [batch] = DataLoader(broken.two_samples(), 2, collate_fn=collate, num_workers=workers)
    assert batch["x"].shape == (2, 128, 32, 40)
    assert MaskedConvNet(128, 2)(batch["x"], batch["sizes"]).shape == (2, 2)


@pytest.mark.parametrize(
    "case", [broken.padded_convolution, broken.padded_pooling, broken.padded_batchnorm]
)
def test_zero_padding_silently_changes_the_result(case):
    wrong, right = case()
    assert (wrong - right).abs().max() > 1e-3


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("channels", [128, len(SIZES)])  # B == C is where a mask can go astray
@pytest.mark.parametrize("filling", [0, 1e6, torch.nan])
def test_an_image_gives_the_same_in_a_batch_as_alone(training, channels, filling):
    model, images = unusual_model(channels).train(training), samples(channels)
    batch = make_collate("pad", 0)(images)["x"]
    together = model(batch.data.masked_fill(~batch.broadcast_mask, filling), batch.sizes)
    alone = [model(sample["x"].permute(2, 1, 0)[None])[0] for sample in images]
    assert_batch_invariant(model, together, alone)


@pytest.mark.parametrize("relu", [False, True])
def test_masked_group_norm_equals_torchs_on_the_image_alone(relu):
    norm = MaskedGroupNorm(2, 6).double()
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(1, 6, 9, 9).double().requires_grad_()
    output = norm(x, pixel_mask(torch.tensor([[4, 7]]), x), relu)
    expected = F.pad(F.group_norm(x[..., :4, :7], 2, norm.weight, norm.bias), (0, 2, 0, 5))
    expected, direction = expected.relu() if relu else expected, torch.randn_like(x)
    torch.testing.assert_close(output, expected, **TOLERANCE)
    inputs = [x, *norm.parameters()]
    gradients = [torch.autograd.grad(y, inputs, direction) for y in (output, expected)]
    torch.testing.assert_close(*gradients, **TOLERANCE)


def test_masked_group_norm_stays_accurate_on_data_with_a_large_offset():
    x = torch.randn(1, 6, 9, 9) + 1000
    output = MaskedGroupNorm(2, 6)(x, pixel_mask(torch.tensor([[4, 7]]), x))[..., :4, :7]
    expected = F.group_norm(x[..., :4, :7].double(), 2)
    torch.testing.assert_close(output.double(), expected, atol=1e-3, rtol=0)


def test_the_grid_is_an_average_pool_of_the_image_alone():
    x = torch.randn(1, 2, 9, 9).double()
    fine = x[..., :5, :7].repeat_interleave(3, 2).repeat_interleave(3, 3)
    grid = average_to_grid(x, torch.tensor([[5, 7]]), 3)
    torch.testing.assert_close(grid, F.avg_pool2d(fine, (5, 7)), **TOLERANCE)


def test_one_image_at_a_time_adds_up_to_the_padded_batchs_gradient():
    model, images, gradients = unusual_model(), samples(), []
    for strategy in ("pad", "per-sample"):
        model.zero_grad()
        for piece in to_inputs(make_collate(strategy, 0)(images)):
            loss(model, piece)[0].backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients, **TOLERANCE)


def test_a_resized_image_gives_the_same_in_a_batch_as_alone():
    model, images, resize = unusual_model(), samples(), make_collate("resize", 20)
    alone = [model(resize([image])["x"])[0] for image in images]
    assert_batch_invariant(model, model(resize(images)["x"]), alone)


def test_collatekit_equals_the_plain_collate():
    images = samples()
    kit, plain = to_inputs(make_collate("pad", 0)(images)), to_inputs(collate(images))
    torch.testing.assert_close(kit, plain, rtol=0, atol=0)


def test_the_plain_collate_never_broadcasts_a_grey_image():
    with pytest.raises(ValueError, match="same number of channels"):
        collate([{"x": torch.ones(2, 2, channels), "y": 0} for channels in (3, 1)])


def test_collate_and_model_train_when_pasted_into_an_empty_folder(tmp_path):
    program = """
import torch
from collate import collate
from model import MaskedConvNet
torch.manual_seed(0)
data = [{"x": torch.rand(5 + i, 12 - i, 128), "y": i % 2} for i in range(4)]
model, losses = MaskedConvNet(128, 2), []
optimizer = torch.optim.SGD(model.parameters(), 0.003)
for batch in torch.utils.data.DataLoader(data * 20, 4, collate_fn=collate):
    loss = torch.nn.functional.cross_entropy(model(batch["x"], batch["sizes"]), batch["y"])
    optimizer.zero_grad(); loss.backward(); optimizer.step(); losses.append(loss.item())
print(losses)
"""
    history = run_pasted("image_variable_size", tmp_path, program)
    assert history[-1] < history[0] / 2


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
    model = make_model(name, channels=128, classes=3)
    report = check_invariance(model, samples(), collate, forward=lambda m, b: m(b["x"], b["sizes"]))
    assert report.ok, report

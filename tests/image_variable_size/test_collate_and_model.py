"""The details of collate.py and model.py, which the lesson doesn't go into."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from image_variable_size.collate import collate
from image_variable_size.model import MaskedGroupNorm, average_to_grid, pixel_mask
from tests.helpers import TOLERANCE, run_pasted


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

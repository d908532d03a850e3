"""A reduction that names no dims means the sample when it is alone, and the batch in a batch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from collatekit import Pad, UnsupportedOperation, masked

from .helpers import Model, assert_exact_in_time, pad_time, sequences


def through_a_buffer(x):
    statistics = torch.zeros(2, dtype=x.dtype)
    statistics[0].copy_(x.mean())
    return x - statistics[0]


FLOW_BACK = {
    "standardised": lambda x: (x - x.mean()) / x.std(),
    "pooled": lambda x: x.mean(1) / x.mean(1).norm(),
    "after more arithmetic": lambda x: x * (x.abs().amax() + 1).rsqrt().view(1, 1, 1),
    "both at once": lambda x: x / torch.std_mean(x)[0],
    "in place": lambda x: x.clone().sub_(x.min()),
    "as a bound": lambda x: x.clamp(max=x.median()),
    "as a condition": lambda x: torch.where(x.max() > 2, x, -x),
    "as a weight": lambda x: F.linear(x, torch.eye(4).double() * x.sum()),
    "a quantile of pooled features": lambda x: x.sum(1) - x.sum(1).quantile(0.5),
    "of chosen positions": lambda x: x - x[x > 0].mean(),
    "of a loss": lambda x: x * F.mse_loss(x, x.tanh()),
    "a count": lambda x: x.sum(1) / (x > 0).sum(),
    "a count as a number": lambda x: x.sum(1) / (x > 0).sum().item(),
    "rounded": lambda x: x / round(x.max().item(), 1),
    "int": lambda x: x / (1 + int(x.abs().max())),
    "a position": lambda x: x * x.mean(1).argmax(),
    "item": lambda x: x / (x.std().item() + 1e-5),
    "float and math": lambda x: x / math.sqrt(float(x.detach().var())),
    "NumPy": lambda x: x - torch.tensor(x.detach().mean().numpy() * 2),
    "through a buffer": through_a_buffer,
}


@pytest.mark.parametrize("lengths", [(5, 2, 7), (3, 3)])
@pytest.mark.parametrize("name", FLOW_BACK)
def test_a_total_that_flows_back_is_refused_and_exact_with_the_advice(name, lengths):
    model = nn.Sequential(nn.Linear(4, 4), Model(lambda m, x: FLOW_BACK[name](x))).double()
    with pytest.raises(UnsupportedOperation, match=r"(?s)Name its dims.*alone=") as refusal:
        masked(model)(pad_time(sequences(lengths)))
    alone = str(refusal.value).split('alone="')[1].split('"')[0]
    assert_exact_in_time(model, sequences(lengths), alone=alone)
    assert_exact_in_time(model, sequences(lengths[:1]))  # one sample is the whole batch


def test_naming_the_dims_gives_each_sample_its_own_statistics():
    model = Model(lambda m, x: (x - x.mean(1, keepdim=True)) / x.std(1, keepdim=True))
    output = masked(model)(Pad()([torch.tensor([5.0, 6]), torch.tensor([1.0, 2, 3, 4])]))
    torch.testing.assert_close(output.unbind()[0], torch.tensor([-1, 1]) / math.sqrt(2))


def test_a_total_cannot_reach_the_samples_through_a_module_that_runs_alone():
    model = Model(lambda m, x: m.shift(x, x.mean()), shift=Model(lambda m, x, by: x - by))
    with pytest.raises(UnsupportedOperation, match=r'(?s)names no dims.*alone=""'):
        masked(model, alone="shift")(pad_time(sequences()))


def test_a_total_is_refused_in_a_model_that_returns_only_its_loss_and_when_compiling():
    model = Model(lambda m, x: (x - x.mean()).square().mean())
    for options in (False, {"disable": True}):
        with pytest.raises(UnsupportedOperation, match="names no dims"):
            masked(model, compile=options)(pad_time(sequences()))


def logged(x):
    print(f"{x.mean().item():.2f}")
    return x * 0.5


def gradient_of_a_sum(x):
    pooled = x.mean(1)
    return torch.autograd.grad(pooled.sin().sum(), pooled, create_graph=True)[0]


HARMLESS = {
    "a test in Python": lambda x: x * 2.0 if x.abs().max() < 1e3 else x,
    "a test on a float": lambda x: x * 2.0 if x.abs().max().item() < 1e3 else x,
    "a test that is close": lambda x: x * 2.0 if x.abs().max().item() < 6 else x * 3.0,
    "any and all": lambda x: torch.where(x.isinf().any(), -x, x) * x.isfinite().all(),
    "a dtype": lambda x: x.to(x.mean()) + x.mean().new_ones(4),
    "a length": lambda x: x[:, : torch.ones_like(x[..., 0]).long().sum(1).max().item() * 9],
    "logged": logged,
    "a gradient": gradient_of_a_sum,
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_total_that_does_not_reach_the_samples_values_is_fine(name):
    model = nn.Sequential(nn.Linear(4, 4), Model(lambda m, x: HARMLESS[name](x))).double()
    assert_exact_in_time(model, sequences())


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (lambda x: x.sum() / x.size(1), "each sample's own size"),
        (lambda x: x.sum() / (len(x) * x.size(1)), "each sample's own size"),
        (lambda x: x - x.sum((0, 1)) / (len(x) * x.size(1)), "each sample's own size"),
        (lambda x: x.sum() / math.prod(x.shape), "each sample's own size"),
        (lambda x: x.sum() / (x.numel() - x.size(1)), "needs one number"),
        (lambda x: x / x.numel() ** 0.5, "a number that counts the whole batch"),
        (lambda x: x.sum((0, 1)) / torch.tensor(x.numel()), "tensor has no handler"),
    ],
)
def test_a_count_that_is_neither_the_samples_nor_the_batchs_is_refused(loss, words):
    with pytest.raises(UnsupportedOperation, match=words):
        masked(Model(lambda m, x: loss(x)))(pad_time(sequences()))


def test_a_count_that_is_returned_is_the_batchs():
    model = Model(lambda m, y: (y.numel(), (y > 1).sum().item() / y.numel()))
    assert masked(model)(Pad()([torch.ones(6), torch.ones(2) * 2])) == (8, 0.25)


def test_the_batch_size_over_a_length_is_no_count():
    samples, model = sequences(), Model(lambda m, x: x.sum(1) * (x.size(0) / x.size(1)))
    expected = torch.stack([4 * x.mean(0) for x in samples])
    torch.testing.assert_close(masked(model)(pad_time(samples)), expected)

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

from collatekit import Pack, Pad, Resize, check_invariance, masked

D = 4


class Step(nn.Module):
    def __init__(self, function, inner=None):
        super().__init__()
        self.function, self.inner = function, inner

    def forward(self, x, batch):
        return (
            self.function(x, batch) if self.inner is None else self.function(x, batch, self.inner)
        )


class Chain(nn.Module):
    """A linear layer, the steps, and another linear layer."""

    def __init__(self, **steps):
        super().__init__()
        self.first, self.steps, self.last = nn.Linear(D, D), nn.ModuleDict(steps), nn.Linear(D, 2)

    def forward(self, batch):
        x = self.first(batch.data if hasattr(batch, "data") else batch.values)
        for step in self.steps.values():
            x = step(x, batch)
        return self.last(x)


def sequences(lengths=(3, 7, 1, 5)):
    return [torch.randn(length, D) for length in lengths]


def masked_mean(x, batch):
    return (x * batch.mask[..., None]).sum(1) / batch.lengths[:, None]


def over_time(x, batch, layer):
    return layer(x.mT).mT


def attend(mask_of):
    def step(x, batch, layer):
        return layer(x, x, x, key_padding_mask=mask_of(batch))[0]

    return Step(step, nn.MultiheadAttention(D, 2, dropout=0.5, batch_first=True))


def positions(of):
    return Step(lambda x, batch, table: x + table(of(batch)), nn.Embedding(16, D))


def documents(mask_of):
    return Step(lambda x, b: F.scaled_dot_product_attention(x, x, x, mask_of(b), dropout_p=0.5))


def packed_lstm(x, batch, lstm):
    _, (hidden, _) = lstm(pack_padded_sequence(x, batch.lengths, True, enforce_sorted=False))
    return torch.cat([*hidden], 1)


def lstm(function=lambda x, batch, layer: layer(x)[0], bidirectional=False):
    size = D // 2 if bidirectional else D
    return Step(function, nn.LSTM(D, size, batch_first=True, bidirectional=bidirectional))


LEFT = Pad(side="left")
FAULTY = {
    "convolution": (
        lambda: {"a": Step(over_time, nn.Conv1d(D, D, 3, padding=1))},
        "a.inner",
        Pad(),
    ),
    "mean": (lambda: {"a": lstm(), "b": Step(lambda x, _: x.mean(1))}, "b", Pad()),
    "bidirectional": (
        lambda: {"a": lstm(bidirectional=True), "b": Step(masked_mean)},
        "a.inner",
        Pad(),
    ),
    "last step": (lambda: {"a": lstm(), "b": Step(lambda x, _: x[:, -1])}, "b", Pad()),
    "last state": (lambda: {"a": lstm(lambda x, _, rnn: rnn(x)[1][0][0])}, "a.inner", Pad()),
    "no mask": (lambda: {"a": attend(lambda _: None)}, "a.inner", Pad()),
    "inverted mask": (lambda: {"a": attend(lambda b: b.mask)}, "a.inner", Pad()),
    "positions": (
        lambda: {"a": positions(lambda b: torch.arange(b.mask.shape[1]))},
        "a",
        LEFT,
    ),
    "group norm": (lambda: {"a": Step(over_time, nn.GroupNorm(1, D))}, "a.inner", Pad()),
    "batch norm": (lambda: {"a": Step(over_time, nn.BatchNorm1d(D))}, "a.inner", Pad()),
    "documents": (lambda: {"a": documents(lambda _: None)}, "a", Pack()),
    "fixed size": (lambda: {"a": Step(lambda x, _: x.mean(1))}, "a", Pad(size=16)),
}
SOUND = {
    "per token": (lambda: {"a": lstm()}, Pad()),
    "masked mean": (lambda: {"a": lstm(), "b": Step(masked_mean)}, Pad(multiple_of=8)),
    "packed": (lambda: {"a": lstm(packed_lstm, bidirectional=True)}, Pad()),
    "attention": (lambda: {"a": attend(lambda b: ~b.mask)}, LEFT),
    "positions": (lambda: {"a": positions(lambda b: (b.mask.cumsum(1) - 1).clamp(min=0))}, LEFT),
    "documents": (
        lambda: {"a": documents(lambda b: b.batch_index[:, None] == b.batch_index)},
        Pack(),
    ),
    "dropout": (lambda: {"a": Step(lambda x, _: F.dropout(x, 0.5))}, Pad()),
    "time-major": (lambda: {"a": Step(lambda x, _: x.transpose(0, 1))}, Pad()),
    "real tokens": (lambda: {"a": Step(lambda x, b: x.transpose(0, 1)[b.mask.T])}, Pad()),
    "flattened": (lambda: {"a": Step(lambda x, _: x.flatten(0, 1))}, Pad()),
    "squeezed": (lambda: {"a": Step(lambda x, b: masked_mean(x, b).squeeze())}, Pad()),
    "float32 only": (lambda: {"a": Step(lambda x, _: x.float() @ torch.eye(D).float())}, Pad()),
    "real batch norm": (
        lambda: {"a": Step(lambda x, b, n: n(x[b.mask]), nn.BatchNorm1d(D))},
        Pad(),
    ),
}


@pytest.mark.parametrize("name", FAULTY)
def test_the_leaking_layer_is_named(name):
    steps, layer, collate = FAULTY[name]
    report = check_invariance(Chain(**steps()), sequences(), collate)
    assert (report.ok, report.checked, report.layer) == (False, True, f"steps.{layer}"), report
    assert report.error > 1e-3
    assert f'"steps.{layer}"' in str(report)


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_passes(name):
    steps, collate = SOUND[name]
    report = check_invariance(Chain(**steps()), sequences(), collate)
    assert (report.ok, report.layer) == (True, None), report


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("convolution", "before every convolution"),
        ("bidirectional", "pack_padded"),
        ("no mask", "key_padding_mask"),
    ],
)
def test_the_report_gives_the_likely_fix(name, words):
    assert words in str(check_invariance(Chain(**FAULTY[name][0]()), sequences(), Pad()))


def test_a_fault_in_the_models_own_forward_has_the_empty_name():
    report = check_invariance(
        nn.Linear(D, 2), sequences(), pad_sequence, forward=lambda m, x: m(x).mean(0)
    )
    assert (report.ok, report.layer) == (False, "")


def test_a_fault_in_the_gradient_alone_is_found():
    def leak(x, batch):
        return masked_mean(x, batch) + x.mean(1) - x.mean(1).detach()

    report = check_invariance(Chain(a=Step(leak)), sequences(), Pad())
    assert not report.ok
    assert "gradients by" in str(report)


@pytest.mark.parametrize(("ignored", "layer"), [(0, None), (-100, "1")])
def test_a_mean_loss_is_checked_with_more_padding(ignored, layer):
    model = nn.ModuleList([nn.Embedding(9, 9), nn.CrossEntropyLoss(ignore_index=ignored)])
    samples = [torch.randint(1, 9, (n,)) for n in (2, 6, 3)]
    report = check_invariance(
        model, samples, pad_sequence, forward=lambda m, x: m[1](m[0](x).mT, x)
    )
    assert (report.ok, report.layer) == (layer is None, layer), report


@pytest.mark.parametrize("training", [True, False])
def test_a_stock_net_fails_naively_and_passes_masked(training):
    block = [nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)]
    net = nn.Sequential(*block, nn.Conv2d(4, 4, 3, padding=1), nn.AdaptiveAvgPool2d(1)).train(
        training
    )
    nn.init.ones_(net[1].bias)
    samples, collate = [torch.rand(3, 5, 9), torch.rand(3, 11, 6)], Pad(dims=(-2, -1))
    assert check_invariance(net, samples, collate, forward=lambda m, b: m(b.data)).layer == "3"
    assert check_invariance(masked(net), samples, collate).ok


@pytest.mark.parametrize(
    ("samples", "collate", "step"),
    [
        (sequences([3, 3]), Pad(), lambda x, _: x.mean(1)),
        (sequences([3]), Pad(), lambda x, _: x.mean(1)),
        (sequences(), lambda s: Pad()(Resize(D)(s)), lambda x, _: x.mean(1)),
        (sequences(), Pad(), lambda x, _: x + torch.as_tensor(np.random.rand(*x.shape))),
    ],
)
def test_it_says_when_nothing_was_checked(samples, collate, step):
    report = check_invariance(Chain(a=Step(step)), samples, collate)
    assert (report.ok, report.checked, report.layer) == (False, False, None)
    assert "Nothing was checked" in str(report)


def test_the_model_is_left_as_it_was_even_if_it_raises():
    model, samples = Chain(a=Step(over_time, nn.BatchNorm1d(D))), sequences()
    model(Pad()(samples)).sum().backward()
    model.first.eval().weight.requires_grad_(False)

    def state():
        tensors = model.state_dict() | {n + ".grad": p.grad for n, p in model.named_parameters()}
        flags = [p.requires_grad for p in model.parameters()], [m.training for m in model.modules()]
        hooks = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())
        return copy.deepcopy((tensors, flags, hooks, torch.get_rng_state(), torch.ones(1)))

    before = state()
    check_invariance(model, samples, Pad())
    with pytest.raises(KeyError):
        check_invariance(model, samples, Pad(), forward=lambda m, b: {0: m(b)}[1])
    torch.testing.assert_close(state(), before, rtol=0, atol=0)

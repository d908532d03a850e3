"""Models that a plain comparison of outputs misses, or blames for the wrong thing."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from collatekit import check_invariance

D = 4


class Net(nn.Module):
    """`step` takes the net, [B, L, D] after a linear layer, and the mask [B, L, 1]."""

    def __init__(self, step, **layers):
        super().__init__()
        self.step, self.first = step, nn.Linear(D, D)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, batch):
        x, lengths = batch
        mask = torch.arange(x.shape[1]) < lengths[:, None]
        return self.step(self, self.first(x), mask[..., None])


def pad(samples):
    return pad_sequence(samples, batch_first=True), torch.tensor(list(map(len, samples)))


def sort_and_pad(samples):
    return pad(sorted(samples, key=len, reverse=True))


def check(net, collate=pad, lengths=(6, 11, 4), **options):
    return check_invariance(net, [torch.randn(n, D) for n in lengths], collate, **options)


def mean(x, mask):
    return (x * mask).sum(1) / mask.sum(1)


def plain_mean(net, x, mask):
    return x.mean(1)


def test_the_report_has_the_line_and_the_size():
    net, samples = Net(plain_mean), [torch.randn(3, D), torch.randn(9, D)]
    report = check_invariance(net, samples, pad)
    number = plain_mean.__code__.co_firstlineno + 1
    assert report.line.endswith(f"_reports.py:{number}, in plain_mean:  return x.mean(1)")
    assert report.line in str(report)
    alone, batched = net(pad(samples[:1]))[0], net(pad(samples))[0]
    change = (batched - alone).abs().max() / alone.abs().max()
    assert report.error == pytest.approx(change.item(), rel=1e-4)


def test_a_sequential_has_no_line_to_blame():
    net = nn.Sequential(nn.Linear(D, D), nn.Softmax(0))
    report = check(net, pad_sequence)
    assert (report.layer, report.line) == ("1", None)
    assert "check_invariance" not in str(report)


@pytest.mark.parametrize("collate", [pad, sort_and_pad])
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_in_training_is_found_in_any_mode_and_order(collate, training):
    net = Net(lambda net, x, mask: mean(net.norm(x.mT).mT, mask), norm=nn.BatchNorm1d(D))
    report = check(net.train(training), collate)
    assert (report.ok, report.layer) == (False, "norm")
    assert "in training mode: padding changes the result" in str(report)
    assert "It moves BatchNorm's statistics" in str(report)
    assert net.norm.training == training


def test_batch_norm_is_found_in_a_training_mode_that_stays_random():
    def step(net, x, mask):
        if net.training:
            x = x + torch.as_tensor(np.random.rand(*x.shape))
        return mean(net.norm(x.mT).mT, mask)

    assert check(Net(step, norm=nn.BatchNorm1d(D))).layer == "norm"


def test_batch_norm_that_was_frozen_by_hand_stays_so():
    net = Net(lambda net, x, mask: mean(net.norm(x.mT).mT, mask), norm=nn.BatchNorm1d(D).eval())
    assert check(net).ok


def test_a_leak_only_under_no_grad_is_found():
    net = Net(lambda _, x, mask: mean(x, mask) if torch.is_grad_enabled() else x.mean(1))
    assert "Not batch invariant under no_grad" in str(check(net))


@pytest.mark.parametrize("noise", [torch.randn_like, lambda x: np.random.rand()])
@pytest.mark.parametrize("leaks", [True, False])
def test_a_leak_beside_noise_in_training_is_found(noise, leaks):
    def step(net, x, mask):
        if net.training:
            x = x + noise(x)
        return x.mean(1) if net.training and leaks else mean(x, mask)

    report = check(Net(step))
    assert (report.ok, report.checked, report.unseen) == (not leaks, True, ()), report


@pytest.mark.parametrize("leaks", [True, False])
def test_objects_in_the_output_are_opened(leaks):
    def step(net, x, mask):
        inner = SimpleNamespace(state=x.mean(1) if leaks else x[:, 0])
        inner.owner = SimpleNamespace(layers=[inner])
        return {"scores": mean(x, mask), "cache": inner.owner}

    report = check(Net(step))
    assert (report.ok, report.checked, report.unseen) == (not leaks, True, ()), report
    assert ("output['cache']['layers'][0]['state']" in str(report)) == leaks


def test_an_object_that_cannot_be_opened_is_not_ok():
    report = check(Net(lambda _, x, mask: (mean(x, mask), lambda: x.mean(1))))
    assert (report.ok, report.checked, report.unseen) == (False, False, ("output[1] (function)",))


@pytest.mark.parametrize(
    "export",
    [
        lambda y: y.tolist(),
        lambda y: y.sum().item(),
        lambda y: 2 * y.detach().numpy(),
        lambda y: [f"class {index}" for index in y.argmax(1).tolist()],
    ],
)
def test_results_that_left_torch_are_compared(export):
    right = check(Net(lambda _, x, mask: export(mean(x, mask))))
    assert right.ok, right
    assert "x.mean(1)" in check(Net(lambda _, x, mask: export(x.mean(1)))).line


def test_a_max_that_the_padding_only_happens_to_lose_is_not_ok():
    net = nn.Conv1d(3, 16, 1)
    clouds = [torch.randn(n, 3) for n in (100, 150, 120)]

    def forward(net, x):
        return net(x.permute(1, 2, 0)).relu().amax(2)

    alone = torch.cat([forward(net, cloud[:, None]) for cloud in clouds])
    torch.testing.assert_close(forward(net, pad_sequence(clouds)), alone)
    report = check_invariance(net, clouds, pad_sequence, forward=forward)
    assert (report.ok, report.checked) == (False, True)
    assert "happens to lose" in str(report)


@pytest.mark.parametrize(
    "forward",
    [
        lambda net, ids: net(ids).sum(0),
        lambda net, ids: net(ids).masked_fill((ids == 0)[..., None], -torch.inf).amax(0),
    ],
)
def test_a_sum_over_zero_padding_and_a_mask_from_the_ids_pass(forward):
    samples = [torch.randint(1, 9, (n,)) for n in (3, 8, 5)]
    net = nn.Embedding(9, D, padding_idx=0)
    report = check_invariance(net, samples, pad_sequence, forward=forward)
    assert report.ok, report


def last_of_packed(net, x, mask):
    packed = pack_padded_sequence(x, mask.sum((1, 2)), batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(net.rnn(packed)[0], batch_first=True)[0][:, -1]


def text_cnn(net, x, mask):
    return net.conv(x.mT).relu().amax(2)


def text_cnn_on_zeros(net, x, mask):
    return net.conv((x * mask).mT).relu().amax(2)


def conformer(net, x, mask):
    x = x + torch.arange(x.shape[1])[:, None].sin()
    return mean(net.attention(x, x, x)[0], mask)


def dpcnn(net, x, mask):
    x = F.max_pool1d(F.relu(x.mT), 3, stride=1, padding=1)
    return mean(F.relu(x).mT, mask)


@pytest.mark.parametrize(
    ("step", "operation", "advice"),
    [
        (last_of_packed, "indexing", "lengths - 1"),
        (text_cnn, "conv1d", "before every convolution"),
        (text_cnn_on_zeros, "amax", "win this max"),
        (conformer, "multi-head attention", "key_padding_mask"),
        (dpcnn, "max_pool1d", "win this max"),
    ],
)
def test_the_advice_fits_the_operation(step, operation, advice):
    layers = {
        "rnn": nn.GRU(D, D, batch_first=True),
        "conv": nn.Conv1d(D, 16, 3, padding=1),
        "attention": nn.MultiheadAttention(D, 2, batch_first=True),
    }
    net = Net(step, **layers)
    nn.init.ones_(net.first.bias)
    report = str(check(net))
    assert f"The operation is {operation}" in report
    assert advice in report
    assert "batch_first=True." not in report


@pytest.mark.parametrize(
    "step",
    [
        lambda _, x, mask: torch.cat([x, x.tanh()], 0),
        lambda _, x, mask: torch.cat([x, x.tanh()], 1),
        lambda _, x, mask: x.mT.flatten(1),
    ],
)
def test_an_output_may_have_any_layout(step):
    report = check(Net(step))
    assert (report.ok, report.unseen) == (True, ()), report
    assert not check(Net(lambda net, x, mask: step(net, x.softmax(1), mask))).ok


@pytest.mark.parametrize("lengths", [(6, 11, 4), (11, 6, 4)])
@pytest.mark.parametrize("undo", ["never", "wrongly", "rightly"])
def test_each_result_must_be_in_its_own_row(lengths, undo):
    def step(net, x, mask):
        order = mask.sum((1, 2)).argsort(descending=True)
        pooled = mean(x[order], mask[order])
        return {"never": pooled, "wrongly": pooled[order], "rightly": pooled[order.argsort()]}[undo]

    assert check(Net(step), lengths=lengths).ok == (undo == "rightly")


def test_a_view_in_place_of_a_transpose_at_the_very_end_is_found():
    assert "part of output" in str(check(Net(lambda _, x, m: x.transpose(0, 1).reshape(x.shape))))


def test_whole_numbers_are_compared_without_rows_too():
    assert check(Net(lambda _, x, mask: mask.cumsum(1)[mask])).ok
    assert not check(Net(lambda _, x, mask: (mask * x.shape[1])[mask])).ok


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*global hooks on modules")
def test_a_compiled_model_runs_uncompiled():
    graphs = []
    net = torch.compile(Net(plain_mean), backend=lambda graph, _: graphs.append(graph) or graph)
    assert ("x.mean(1)" in check(net).line, graphs) == (True, [])


def test_a_model_that_needs_sorted_samples_passes_with_a_remark():
    def step(net, x, mask):
        return net.rnn(pack_padded_sequence(x, mask.sum((1, 2)), batch_first=True))[1]

    report = check(Net(step, rnn=nn.GRU(D, D)), lengths=(11, 6, 4))
    assert (report.ok, len(report.unseen)) == (True, 1), report


def test_a_loss_that_is_scaled_by_the_padded_length_is_not_ok():
    assert not check(Net(lambda _, x, mask: (x * mask).square().sum() * (1 / mask.numel()))).ok


def to_fixed_width(samples):
    x, lengths = pad(samples)
    return F.pad(x, (0, 0, 0, 16 - x.shape[1])), lengths


@pytest.mark.parametrize("step", [plain_mean, lambda _, x, mask: x[mask[..., 0]]])
def test_a_fixed_width_is_never_ok(step):
    report = check(Net(step), to_fixed_width)
    assert (report.ok, report.checked) == (False, False)
    assert "fixed width" in str(report)


def test_a_fixed_width_in_one_field_is_never_ok():
    def forward(net, batch):
        fixed, (x, _) = batch
        return net(fixed)[:, None] + x

    report = check(Net(plain_mean), lambda s: (to_fixed_width(s), pad(s)), forward=forward)
    assert (report.ok, report.checked) == (False, False)
    assert "padded to a fixed width" in report.unseen[0]


def test_samples_of_one_size_are_never_ok_but_show_a_wrong_batch_dim():
    assert "need no padding" in str(check(Net(plain_mean), lengths=(5, 5, 5)))
    net = Net(lambda net, x, _: net.rnn(x)[0], rnn=nn.GRU(D, D))
    assert "batch_first=True" in str(check(net, lengths=(5, 5, 5)))


@pytest.mark.slow
def test_a_transformers_model_that_gets_its_mask_is_told_the_real_cause():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    convolutions = {"conv_dim": [4, 4], "conv_stride": [2, 2], "conv_kernel": [4, 3]}
    config = transformers.Wav2Vec2Config(
        num_attention_heads=2, num_conv_pos_embedding_groups=2, **sizes, **convolutions
    )

    def forward(model, batch):
        audio, lengths = batch
        mask = torch.arange(audio.shape[1]) < lengths[:, None]
        return model(audio, attention_mask=mask.long()).last_hidden_state

    samples = [torch.randn(n) for n in (60, 100)]
    report = check_invariance(transformers.Wav2Vec2Model(config), samples, pad, forward=forward)
    assert report.layer == "feature_extractor.conv_layers.0.layer_norm"
    assert "This norm takes its statistics from the padding" in str(report)


def test_a_pad_id_that_the_model_does_not_expect_is_named():
    def forward(net, ids):
        return mean(net(ids), (ids != 1)[..., None])

    samples = [torch.randint(2, 9, (n,)) for n in (3, 8)]
    report = check_invariance(nn.Embedding(9, D), samples, lambda s: pad(s)[0], forward=forward)
    assert "padded with id 0, but the model takes 1" in str(report)

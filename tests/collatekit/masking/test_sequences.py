"""Models of text, features and audio, written with no mask anywhere."""

import functools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from collatekit import Pad, Padded, UnsupportedOperation, masked

from .helpers import Model, assert_exact_in_time, assert_same, pad_time, sequences, tokens

# With as many samples as features, equal lengths, a single sample, and a single step.
LENGTHS = pytest.mark.parametrize("lengths", [(5, 2, 7, 4), (3, 3), (4,), (1, 6)])


@LENGTHS
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_a_stacked_bidirectional_rnn_is_exact_with_its_states(kind, batch_first, lengths):
    rnn = kind(4, 3, num_layers=2, bidirectional=True, batch_first=batch_first)
    model = Model(lambda m, x, h: m.rnn(x if batch_first else x.transpose(0, 1), h), rnn=rnn)
    samples, given = sequences(lengths), torch.randn(2, 4, len(lengths), 3).double()

    def run(model, x, state):
        output, last = model(x, tuple(state) if kind is nn.LSTM else state[0])
        return output, torch.cat(last) if kind is nn.LSTM else last

    output, last = run(masked(model), pad_time(samples), given)
    each = [run(model, x[None], given[:, :, [i]]) for i, x in enumerate(samples)]
    assert isinstance(output, Padded)  # batch-first, while the states are as the model has them
    alone = [output.squeeze(0 if batch_first else 1) for output, _ in each]
    assert_same(model, [*output.unbind(), last], [*alone, torch.cat([h for _, h in each], 1)])


def heads_in_the_batch(m, x):
    batch, length, _ = x.shape
    q = x.view(batch, length, 2, 2).transpose(1, 2).reshape(batch * 2, length, 2)
    scores = torch.baddbmm(torch.full((length, length), -math.inf).double().triu(1), q, q.mT)
    mixed = torch.bmm(scores.softmax(-1), q).view(-1, 2, length, 2)
    return mixed.transpose(1, 2).reshape(batch, length, -1)


def rotary(m, x):
    angles = torch.outer(torch.arange(x.size(1)).double(), torch.tensor([1.0, 0.1]).double())
    turned = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) * torch.polar(
        angles * 0 + 1, angles
    )
    return torch.view_as_real(turned).flatten(-2)


def sinusoids(m, x):
    table, steps = torch.zeros(x.size(1), 4), torch.arange(0, x.size(1))[:, None]
    table[:, 0::2], table[:, 1::2] = steps.sin(), steps.cos()
    return x + table


def class_token(m, x):
    x = torch.cat([m.table[:1].expand(x.shape[0], -1, -1), x], 1)
    return m.attention(x + m.table[: x.size(1)], x, x)[0][:, 0]


def local_window(m, x):
    steps = torch.arange(x.size(1))
    return m.attention(x, x, x, attn_mask=(steps[:, None] - steps).abs() > 1)[0]


def shift_right(m, x):
    shifted = x.new_zeros(x.shape)
    shifted[:, 1:], shifted[:, 0] = x[:, :-1], 7
    return shifted


def into_a_buffer(m, x):
    buffer = torch.zeros(len(x), 9, 4, dtype=x.dtype)
    buffer[:, : x.size(1)] = x
    return buffer.flatten(1)


def spectrogram(m, x):
    spectrum = torch.stft(
        x.flatten(1), 4, 2, window=torch.hann_window(4).double(), return_complex=True
    )
    return (spectrum.abs() + 1).log()


def causal_mean(m, x):
    length = x.size(1)
    return (torch.ones(length, length).double().tril() @ (x + m.table[:length])).sin() / length


def masks_of_its_own(m, x):
    return m.attention(x, x, x, key_padding_mask=x[..., 0] < x[:, :1, 0])[1]


STEPS = {
    "last step": lambda m, x: x[:, -1] + x[torch.arange(len(x)), x[..., 0].argmax(1)],
    "flip, cumsum and cat": lambda m, x: torch.cat([x.flip(1), x.cumsum(1)], 1),
    "attention pooling": lambda m, x: (x[..., :1].softmax(1) * x).sum(1),
    "mean by hand": lambda m, x: x.sum(1) / x.size(1),
    "learned queries": lambda m, x: m.attention(m.table[:2].repeat(len(x), 1, 1), x, x)[0],
    "weights of each head": lambda m, x: m.attention(x, x, x, average_attn_weights=False)[1],
    "added keys": lambda m, x: m.biased(x, x, x)[1],
    "grouped queries": lambda m, x: F.scaled_dot_product_attention(
        torch.stack([x, -x, x * 2, x.sin()], 1),
        *[torch.stack([x, x.cos()], 1)] * 2,
        enable_gqa=True,
    ),
    "rows": lambda m, x: torch.addmm(m.table[0], x.view(-1, 4), m.table[:4]).view(x.shape),
    "time-major rows": lambda m, x: (
        x.transpose(0, 1).flatten(0, 1).tanh().unflatten(0, (-1, len(x))).transpose(0, 1)
    ),
    "pairs of frames": lambda m, x: x[:, : x.size(1) // 2 * 2].reshape(len(x), -1, 8).sum(1),
    "neighbours": lambda m, x: (
        (x[:, None] - x[:, :, None] - 1).norm(dim=3).amin(2)
        + x.diff(dim=1, prepend=x[:, :1]).sum(2)
    ),
    "noise as a VAE draws it": lambda m, x: (
        x.mean(1) + torch.DoubleTensor(x.mean(1).size()).fill_(2)
    ),
    "noise from new": lambda m, x: x + x.new(x.size()).fill_(2) + x.new(x.size(0), 1, 4).zero_(),
    "a pooled shape with a length added": lambda m, x: (
        x.new_ones(x.mean(1).shape + x.shape[1:2]) * x.mT
    ),
    "reshaped in place": lambda m, x: x * x.mean(1).unsqueeze_(1).unsqueeze_(0).squeeze_(0),
    "transposed in place": lambda m, x: (x + 1).transpose_(1, 2).mean(2) + x.sum(1).t_().t(),
    "last step, unsqueezed in place": lambda m, x: x[:, -1].unsqueeze_(1) + x,
    "a table that is as long as the batch": lambda m, x: x / torch.ones(2, x.size(1)).sum(),
    "own count": lambda m, x: x.sum((1, 2))[:, None] / (x.numel() / x.size(0)),
    "own count, by len": lambda m, x: x.sum((1, 2))[:, None] / (x.numel() // len(x)),
    "gather": lambda m, x: x.gather(1, x.argsort(1)[:, :1]),
    "time-major zeros": lambda m, x: (
        x + x.new_ones(x.size(1), x.size(0), 4).cumsum(0).transpose(0, 1)
    ),
    "checkpointed": lambda m, x: checkpoint(causal_mean, m, x, use_reentrant=False),
    "checkpointed, reentrant": lambda m, x: checkpoint(causal_mean, m, x, use_reentrant=True),
    **{
        f.__name__: f
        for f in (
            heads_in_the_batch,
            rotary,
            sinusoids,
            class_token,
            local_window,
            shift_right,
            into_a_buffer,
            spectrogram,
            masks_of_its_own,
        )
    },
}


@LENGTHS
@pytest.mark.parametrize("name", STEPS)
def test_a_step_on_embedded_tokens_is_exact(name, lengths):
    model = Model(
        lambda m, ids: STEPS[name](m, m.embedding(ids - 1)),
        embedding=nn.Embedding(30, 4),
        table=nn.Parameter(torch.randn(9, 4)),
        attention=nn.MultiheadAttention(4, 2, batch_first=True),
        biased=nn.MultiheadAttention(4, 2, batch_first=True, add_bias_kv=True, add_zero_attn=True),
    )
    assert_exact_in_time(model, [torch.randperm(29)[:length] + 1 for length in lengths])
    assert not torch.overrides.has_torch_function([model.table])  # no mode is left on


@LENGTHS
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_a_transformer_is_exact_on_sources_and_targets(batch_first, training, lengths):
    def translate(m, source, target):
        future = m.net.generate_square_subsequent_mask(target.size(1), dtype=torch.float64)
        swap = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
        return swap(m.net(swap(source), swap(target), tgt_mask=future))

    net = nn.Transformer(4, 2, 2, 2, 8, dropout=0, batch_first=batch_first)
    model = Model(translate, net=net).train(training)
    sources, targets = sequences(lengths), sequences([n + 2 for n in reversed(lengths)])
    assert_exact_in_time(model, sources, targets)
    with torch.no_grad():  # where torch has a fused path
        last = masked(model)(pad_time(sources), pad_time(targets)).unbind()[-1]
        torch.testing.assert_close(last, model(sources[-1][None], targets[-1][None])[0])


def flat_cross_entropy(x, y, **options):
    return F.cross_entropy(x.reshape(-1, 4), y.reshape(-1), **options)


LOSSES = {
    "flat": flat_cross_entropy,
    "weighted": lambda x, y: flat_cross_entropy(
        x, y, weight=torch.arange(4.0).double(), label_smoothing=0.1
    ),
    "classes in dim 1": lambda x, y: F.nll_loss(x.log_softmax(2).mT, y, reduction="sum"),
    "soft": lambda x, y: F.cross_entropy(x.mT, F.one_hot(y, 4).double().mT),
    "by hand": lambda x, y: -x.log_softmax(2).gather(2, y[..., None]).mean(),
    "by count": lambda x, y: x.square().sum() / x.numel() + x.sum() / (x.size(0) * x.size(1)),
    "by a count as a float": lambda x, y: x.square().sum() / float(x.numel()),
    "by a quotient": lambda x, y: x.sum() / (x.numel() / x.size(2)),
    "by a reciprocal": lambda x, y: x.sum() * (1 / x.numel()),
    "by more arithmetic": lambda x, y: x.sum() / (x.numel() - 1) + x.sum() * x.numel() ** -0.5,
    "by merged rows": lambda x, y: x.sum((0, 1)).sum() / (2 * x.flatten(0, 1).shape[0]),
    "by a mask's count": lambda x, y: (x[..., 0] * (y > 0)).sum() / (y > 0).sum().item(),
    "weighted sum": lambda x, y: 0.3 * x.mean() + x.std().log() * x.abs().max(),
    "chosen tokens": lambda x, y: F.cross_entropy(x[y != 1], y[y != 1]),
    "squared": lambda x, y: F.mse_loss(x[..., 0], y.double()),
    "binary": lambda x, y: F.binary_cross_entropy(x[..., 0].sigmoid(), (y > 1).double()),
    "divergence": lambda x, y: (
        F.kl_div(x.flatten(0, 1), x.flatten(0, 1).exp(), reduction="batchmean")
        + F.kl_div(x.flatten(0, 1), x.flatten(0, 1).sigmoid(), reduction="batchmean")
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_inside_the_model_is_over_real_positions(name):
    model = Model(lambda m, x, y: LOSSES[name](m.head(x), y), head=nn.Linear(4, 4))
    samples, labels = sequences(), [y % 4 for y in tokens()]
    # These steps treat each position alike, so the samples can be joined into one.
    expected = model(torch.cat(samples)[None], torch.cat(labels)[None])
    assert_same(model, [masked(model)(pad_time(samples), pad_time(labels))], [expected])


def ctc(m, x, y):
    scores = m.head(x).log_softmax(2).transpose(0, 1)
    lengths = [torch.full((x.size(0),), n, dtype=torch.long) for n in (x.size(1), y.size(1))]
    return F.ctc_loss(scores, y % 3 + 1, *lengths)


def answer_position(m, x, y):
    return F.cross_entropy(m.head(x)[..., 0], y[:, 0] % 2)


@pytest.mark.parametrize("loss", [ctc, answer_position])
def test_a_loss_per_sample_is_averaged_over_the_batch(loss):
    model, samples, labels = Model(loss, head=nn.Linear(4, 4)), sequences(), tokens((2, 1, 3, 2))
    each = torch.stack([model(x[None], y[None]) for x, y in zip(samples, labels, strict=True)])
    assert_same(model, [masked(model)(pad_time(samples), pad_time(labels))], [each.mean()])


def test_an_rnn_that_runs_along_the_batch_is_refused():
    with pytest.raises(UnsupportedOperation, match=r"GRU.*across the batch"):
        masked(nn.GRU(4, 3).double())(pad_time(sequences()))


def test_sentences_of_documents_go_through_one_rnn():
    def read(m, x):
        batch, sentences, words, _ = x.shape
        return m.rnn(x.view(batch * sentences, words, 4))[1][0].view(batch, sentences, -1).mean(1)

    model = Model(read, rnn=nn.GRU(4, 3, batch_first=True))
    documents = [torch.randn(*size, 4).double() for size in [(2, 5), (4, 3), (1, 1)]]
    together = masked(model)(Pad(torch.nan, dims=(0, 1))(documents))
    assert_same(model, list(together), [model(x[None])[0] for x in documents])


def test_a_training_step_reads_no_value_back():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = Model(
        lambda m, x: m.layer(m.norm(x.mT).mT)[:, -1].sum(), layer=layer, norm=nn.BatchNorm1d(4)
    )
    masked(model.to("meta"))(pad_time(sequences()).to("meta")).backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())


@pytest.mark.parametrize("lengths", [(5, 2, 7, 4), (3, 3)])
def test_einops_is_exact(lengths):
    einops = pytest.importorskip("einops")

    def attend(m, x):
        q = einops.rearrange(m.linear(x), "b n (h d) -> (b h) n d", h=2)
        mixed = einops.einsum(q, q, "r i d, r j d -> r i j").softmax(-1) @ q
        pooled = einops.reduce(mixed, "(b h) n d -> b (h d)", "mean", h=2)
        return x + einops.repeat(pooled, "b d -> b n d", n=x.shape[1])

    assert_exact_in_time(Model(attend, linear=nn.Linear(4, 4)), sequences(lengths))


@pytest.mark.parametrize("masked_first", [True, False])
def test_einops_shares_no_sizes_between_masked_and_plain_calls(masked_first):
    einops = pytest.importorskip("einops")
    samples = sequences((3 + masked_first,) * 2)  # a shape that its cache hasn't seen
    model = Model(lambda _, x: einops.repeat(x.mean(1), "b d -> b n 1 d", n=x.shape[1]))
    calls = {
        Padded: (masked(model), pad_time(samples)),
        torch.Tensor: (model, torch.stack(samples)),
    }
    expected = torch.stack([x.mean(0).expand(len(x), 1, -1) for x in samples])
    for kind in calls if masked_first else reversed(calls):
        output = calls[kind][0](calls[kind][1])
        assert type(output) is kind
        torch.testing.assert_close(output.data, expected)


def test_a_shape_is_a_key_where_the_samples_agree():
    samples = sequences((3, 3))
    model = Model(lambda _, x: x * {(2, 3, 4): 5}[x.shape] * {3: 2}[x.shape[1]])
    torch.testing.assert_close(masked(model)(pad_time(samples)).data, torch.stack(samples) * 10)


def test_a_cache_by_size_serves_any_batch_size_and_plain_calls():
    @functools.lru_cache
    def table(length, width):
        return torch.arange(length)[:, None] * torch.ones(width)

    model = Model(lambda m, x: x + table(x.size(1), x.size(2)))
    for lengths in [(3, 3), (3, 3, 3), (3,), (3, 3)]:
        samples = sequences(lengths)
        together = masked(model)(pad_time(samples))
        assert type(model(samples[0][None])) is torch.Tensor
        torch.testing.assert_close(together.data, torch.stack(samples) + torch.arange(3)[:, None])


def test_torch_func_takes_gradients_through_the_last_step():
    model, samples = Model(lambda m, x: m.head(x)[:, -1], head=nn.Linear(4, 4)), sequences()
    wrapped, batch = masked(model), pad_time(samples)
    gradients = torch.func.grad(
        lambda weights: torch.func.functional_call(wrapped, weights, (batch,)).sin().sum()
    )(dict(model.named_parameters()))
    sum(model(x[None]).sin().sum() for x in samples).backward()
    torch.testing.assert_close(gradients, {name: p.grad for name, p in model.named_parameters()})


PAST_THE_END = {
    "gather": lambda x, at: x.gather(1, at[:, None, None]),
    "answer": lambda x, at: F.cross_entropy(x[..., 0], at, reduction="none"),
    "ctc": lambda x, at: F.ctc_loss(x.transpose(0, 1), at[:, None] % 3 + 1, at, at * 0 + 1),
}


@pytest.mark.parametrize("name", PAST_THE_END)
def test_reading_past_a_short_samples_end_is_an_error_as_it_is_alone(name):
    model, samples = Model(lambda m, *inputs: PAST_THE_END[name](*inputs)), sequences((5, 2))
    with pytest.raises((RuntimeError, IndexError)):
        model(samples[1][None], torch.tensor([3]))
    with pytest.raises(UnsupportedOperation, match="past the end of a sample"):
        masked(model)(pad_time(samples), torch.tensor([3, 3]))


@pytest.mark.filterwarnings("error:masked")
def test_a_graph_cannot_read_past_a_samples_end_either():
    model = masked(
        Model(lambda m, *inputs: PAST_THE_END["gather"](*inputs)), compile={"disable": True}
    )
    model(pad_time(sequences((5, 2))), torch.tensor([0, 0]))
    with pytest.raises(RuntimeError, match="out of bounds"):
        model(pad_time(sequences((5, 2))), torch.tensor([3, 3]))


def test_numpy_takes_a_size_that_all_samples_share():
    model = Model(lambda m, x: x + torch.from_numpy(np.arange(x.size(1)))[:, None])
    samples = sequences((3, 3))
    torch.testing.assert_close(masked(model)(pad_time(samples)).data, model(torch.stack(samples)))

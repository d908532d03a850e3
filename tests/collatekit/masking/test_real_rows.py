"""Skipping the padding changes no result, whatever the model then does with a deferred tensor."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from collatekit import Pad, masked
from collatekit._core import devices
from collatekit.masking import handles, table
from collatekit.masking.ragged import extents_of, track
from collatekit.masking.real_rows import attention, rules

from .helpers import Model, assert_exact_in_time, assert_same, pad_time, sequences, tokens
from .test_no_waits import train_on_meta

LENGTHS = (5, 2, 7, 4)


@pytest.fixture
def always(monkeypatch):
    """Small models work on rows too, and unwritten memory holds NaN, so that reading it shows."""
    for name in ("LEAST_PADDING", "LEAST_SAVED_ON_CPU", "LEAST_SAVED_ON_ACCELERATOR"):
        monkeypatch.setattr(rules, name, 0)
    monkeypatch.setattr(attention, "LEAST_WORK_PER_SAMPLE", 0)
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def flops(model, *batches):
    """Without gradients, since the counter's hooks on them would have every tensor written."""
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(*batches)
    return counter.get_total_flops()


def between_layers(step):
    """`step` gets a deferred tensor of [B, L, 4], and a layer on real rows reads its result."""
    return Model(
        lambda self, x: self.last(step(self, self.first(x))),
        first=nn.Linear(4, 4),
        inner=nn.Linear(4, 4),
        last=nn.Linear(4, 4),
        norm=nn.LayerNorm(4),
        table=nn.Parameter(torch.randn(16, 4)),
    )


@pytest.mark.parametrize(("lengths", "rows"), [((100, 10, 10, 10), 130), ((100, 99, 98, 97), 400)])
def test_a_wide_layer_computes_the_padding_only_if_there_is_little(lengths, rows):
    batch = Pad()([torch.randn(length, 256) for length in lengths])
    assert flops(masked(nn.Linear(256, 256)), batch) == 2 * rows * 256 * 256


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def heads(x):
    return x.view(x.size(0), x.size(1), 2, 2).transpose(1, 2)


def attend(self, x, **options):
    result = F.scaled_dot_product_attention(heads(x), heads(self.inner(x)), heads(x), **options)
    return result.transpose(1, 2).reshape(x.shape)


def near(x):
    places = torch.arange(x.size(1))
    return (places[:, None] - places).abs() < 2


def write_to_a_view(self, x):
    before = x + 1
    x[..., :2].mul_(3)
    return x + before


def write_to_the_base(self, x):
    view = x.view(-1, 4)
    x += 1
    return self.inner(view).view(x.shape)


def write_after_dropout(self, x):
    F.dropout(x, training=False).mul_(2)
    return x


def hook_after_use(self, x):
    result = self.inner(x)
    x.register_hook(lambda gradient: 3 * gradient)
    return result


def without_gradient(self, x):
    with torch.no_grad():
        scale = self.inner(x).sigmoid()
    return x * scale


STEPS = {
    "activation": lambda self, x: F.gelu(x) * torch.sigmoid(2 * x) - x.pow(2) / 3,
    "norm": lambda self, x: self.norm(x + self.inner(x)),
    "norm by hand": lambda self, x: x * (x.square().mean(-1, keepdim=True) + 1).rsqrt(),
    "softmax": lambda self, x: x.softmax(-1) + x.softmax(1),
    "positions": lambda self, x: x + self.table[: x.size(1)],
    "pooled": lambda self, x: self.inner(x) * x.mean(1, keepdim=True),
    "halves": lambda self, x: torch.cat([-x[..., 2:], x.chunk(2, -1)[0]], -1),
    "flattened": lambda self, x: torch.addmm(self.table[0], x.view(-1, 4), self.table[:4]).view_as(
        x
    ),
    "time first": lambda self, x: self.inner(x.transpose(0, 1)).contiguous().transpose(0, 1),
    "time first, flattened": lambda self, x: (
        (x.transpose(0, 1).reshape(-1, 4) @ self.table[:4]).view(-1, x.size(0), 4).transpose(0, 1)
    ),
    "channels first": lambda self, x: (x.transpose(1, 2) * self.table[0, :, None]).transpose(1, 2),
    "pairs": lambda self, x: self.inner(x.view(x.size(0), -1, 2).tanh().view(x.shape)),
    "all pairs": lambda self, x: (x[:, None] * self.inner(x)[:, :, None]).mean(2),
    "shorter": lambda self, x: torch.cat([x[:, 1:], x[:, :1]], 1),
    "attention": attend,
    "causal attention": lambda self, x: attend(self, x, is_causal=True),
    "local attention": lambda self, x: attend(self, x, attn_mask=near(x)),
    "detached": lambda self, x: x * x.detach(),
    "own backward": lambda self, x: Reversed.apply(x),
    "checkpoint": lambda self, x: checkpoint(
        lambda y: self.inner(y).tanh(), x, use_reentrant=False
    ),
    "checkpoint that starts with a norm": lambda self, x: checkpoint(
        lambda y: self.inner(self.norm(y)), x, use_reentrant=False
    ),
    "write to a view": write_to_a_view,
    "write to the base": write_to_the_base,
    "write after dropout": write_after_dropout,
    "hook after use": hook_after_use,
    "without gradient": without_gradient,
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_on_deferred_rows_gives_what_each_sample_gives_alone(always, name):
    assert_exact_in_time(between_layers(STEPS[name]), sequences())


def test_random_chains_of_those_steps_do_too(always, request):
    for seed in range(request.config.getoption("--sweep") or 40):
        names = random.Random(seed).choices(list(STEPS), k=4)

        def chain(self, x, names=names):
            for name in names:
                # Autograd forbids a write to what the last step has saved.
                x = STEPS[name](self, x + 1 if name.startswith("write") else x).contiguous()
            return x

        torch.manual_seed(seed)
        assert_exact_in_time(between_layers(chain), sequences(), tolerance=1e-7)


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_transformer_multiplies_no_more_than_for_each_sample_alone(always, norm_first):
    def translate(self, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(target.size(1), dtype=torch.float64)
        memory = self.encoder(self.words(source))
        return self.decoder(self.words(target), memory, tgt_mask=mask)

    options = {"dropout": 0, "batch_first": True, "norm_first": norm_first}
    model = Model(
        translate,
        words=nn.Embedding(30, 8),
        encoder=nn.TransformerEncoderLayer(8, 2, 16, **options),
        decoder=nn.TransformerDecoderLayer(8, 2, 16, **options),
    )
    sources, targets = tokens(), tokens((3, 6, 2, 2))
    assert_exact_in_time(model, sources, targets)
    alone = sum(flops(model, x[None], y[None]) for x, y in zip(sources, targets, strict=True))
    assert flops(masked(model), pad_time(sources), pad_time(targets)) == alone


@pytest.mark.parametrize("family", ["bert", "gpt2", "llama"])
def test_a_stock_language_model_multiplies_real_rows_and_has_the_same_loss(always, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 30}
    config = transformers.AutoConfig.for_model(family, intermediate_size=16, **sizes)
    kind = "AutoModelForMaskedLM" if family == "bert" else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config).double().eval()
    samples = tokens()
    batch = pad_time(samples)
    output = masked(model)(batch, labels=batch)
    each = [model(x[None], labels=x[None]) for x in samples]
    counts = torch.tensor(LENGTHS) - int(family != "bert")
    loss = sum(one.loss * count for one, count in zip(each, counts, strict=True)) / counts.sum()
    alone = [loss, *(one.logits[0] for one in each)]
    assert_same(model, [output.loss, *output.logits.unbind()], alone, 1e-5)  # parts use float32
    assert flops(masked(model), batch) <= sum(flops(model, x[None]) for x in samples)


def test_features_that_a_hook_keeps_have_their_values_and_gradients(always):
    model, samples, kept = between_layers(STEPS["norm"]), sequences(), []
    model.first.register_forward_hook(lambda module, args, output: kept.append(output))

    def features_and_gradient(output):
        features = kept.pop()
        features.retain_grad()
        output.square().sum().backward()
        return features, features.grad

    features, gradient = features_and_gradient(masked(model)(pad_time(samples)).data)
    for index, sample in enumerate(samples):
        own_features, own_gradient = features_and_gradient(model(sample[None]))
        torch.testing.assert_close(features.mean(1)[index], own_features[0].mean(0))
        torch.testing.assert_close(gradient.sum(1)[index], own_gradient[0].sum(0))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_repeats_its_dropout(always, use_reentrant):
    def step(self, x):
        return checkpoint(lambda y: F.dropout(self.inner(y)), x, use_reentrant=use_reentrant)

    model = between_layers(step)
    model.last = nn.Identity()
    output = masked(model)(pad_time(sequences())).data
    output.sum().backward()
    # Each value that is kept is doubled, and so adds 2 to the gradient of its bias.
    torch.testing.assert_close(model.inner.bias.grad, 2.0 * (output != 0).sum((0, 1)).double())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_goes_on_after_a_pass_without_gradients(always, mode):
    model, samples = between_layers(attend), sequences((3, 9, 2, 6))
    with mode():
        output = masked(model)(pad_time(samples))
        torch.testing.assert_close(output.unbind()[0], model(samples[0][None])[0])
    assert_exact_in_time(model, samples)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["activation", "attention", "time first", "halves"])
def test_the_outputs_for_a_plain_batch_are_written(always, mode, name):
    model, samples = nn.Sequential(between_layers(STEPS[name])), sequences()
    batch = Pad()(samples)
    with mode():
        output = masked(model, masks={"input": "mask"})(batch.data, mask=batch.mask)
        alone = [model(x[None])[0] for x in samples]
    torch.testing.assert_close(batch.with_data(output).unbind(), alone)


def test_a_batch_that_the_model_sorts_keeps_each_samples_length(always):
    def forward(self, x, lengths):
        order = lengths.argsort(descending=True)
        return attend(self, self.inner(x[order]))[order.argsort()]

    model, samples = Model(forward, inner=nn.Linear(4, 4)), sequences()
    together = masked(model)(pad_time(samples), torch.tensor(LENGTHS)).unbind()
    assert_same(model, together, [model(x[None], torch.tensor([len(x)]))[0] for x in samples])


def test_a_module_that_runs_alone_gets_written_values(always):
    assert_exact_in_time(between_layers(STEPS["norm"]), sequences(), alone="norm")


def test_autocast_gives_the_dtype_and_the_values_that_it_gives_alone(always):
    model, samples = between_layers(STEPS["norm"]).float(), [x.float() for x in sequences()]
    with torch.autocast("cpu", torch.bfloat16):
        together = masked(model)(pad_time(samples)).unbind()
        torch.testing.assert_close(list(together), [model(x[None])[0] for x in samples])


def test_a_users_handler_still_gets_every_call(always, monkeypatch):
    monkeypatch.setattr(table, "HANDLERS", dict(table.HANDLERS))
    monkeypatch.setattr(table, "ROW_HANDLERS", dict(table.ROW_HANDLERS))

    @handles("tanh")
    def doubled(func, input):
        return track(2 * func(input), extents_of(input))

    model = Model(lambda self, x: self.layer(x).tanh(), layer=nn.Linear(4, 4))
    samples = sequences()
    together = masked(model)(pad_time(samples))
    torch.testing.assert_close(together.unbind()[0], 2 * model(samples[0][None])[0])


def test_nothing_is_read_back_from_an_accelerator_and_no_copy_blocks(always, monkeypatch):
    monkeypatch.setattr(devices, "NON_BLOCKING_DEVICES", ("meta",))
    batch = Pad()(sequences((11, 3, 6)))  # sizes that no other test has left in a cache
    assert set(train_on_meta(masked(between_layers(STEPS["positions"])), batch)) == {False}

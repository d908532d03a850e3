"""Plant one leak at a time in a right model: each is caught, and no right model is blamed."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from collatekit import Collate, Pack, Pad, check_invariance
from recipes import causal_lm

from .helpers import slow

D, WORDS = 8, 12
COLLATE = Collate({"ids": Pad(), "labels": Pad(-100)})


def make_samples(lengths=(7, 5, 3, 2)):
    return [{key: torch.randint(1, WORDS, (n,)) for key in ("ids", "labels")} for n in lengths]


class Tagger(nn.Module):
    """Right, unless `leak` names one of its mistakes. `ends` chooses what it returns."""

    def __init__(self, leak=None, ends="pooled"):
        super().__init__()
        self.leak, self.ends = leak, ends
        self.embed, self.places = nn.Embedding(WORDS, D), nn.Embedding(16, D)
        self.conv = nn.Conv1d(D, D, 3, padding=1)
        self.norm = nn.InstanceNorm1d(D)
        self.rnn = nn.GRU(D, D // 2, bidirectional=True, batch_first=True)
        self.across = nn.GRU(D, D, batch_first=leak != "time-major RNN")
        self.attend = nn.MultiheadAttention(D, 2, 0.3, batch_first=leak != "time-major attention")
        self.branch, self.head = nn.Conv1d(D, D, 3, padding=1), nn.Linear(D, WORDS)
        self.drop = nn.Dropout(0.5)
        if "zero" in f"{leak} {ends}":
            for parameter in (*self.branch.parameters(), *self.head.parameters()):
                nn.init.zeros_(parameter)

    def forward(self, batch):
        leak, ids, labels = self.leak, batch["ids"], batch["labels"].data
        mask, lengths, real = ids.mask, ids.lengths, ids.mask[..., None]
        steps = torch.arange(mask.shape[1])
        x = self.embed(ids.data)
        x = x + self.places(steps.flip(0) if leak == "positions from the end" else steps)
        x = self.conv((x if leak == "conv reads padding" else x * real).mT).mT
        x = x + self.branch((x if leak == "zero-initialised branch" else x * real).mT).mT
        if leak == "instance norm":
            x = self.norm(x.mT).mT
        if leak == "centred on the batch" or (leak == "only in training" and self.training):
            x = x - x[mask].mean(0)
        if leak == "scaled by the padded length":
            x = x / x.shape[1] ** 0.5
        if leak == "rolled":
            x = x + x.roll(1, 1)
        if leak == "view for transpose":
            x = x.transpose(0, 1).reshape(x.shape)
        if leak == "unpacked RNN":
            x = self.rnn(x)[0]
        else:
            order = lengths.argsort(descending=True)
            packed = pack_padded_sequence(x[order], lengths[order], batch_first=True)
            x = pad_packed_sequence(self.rnn(packed)[0], True, total_length=mask.shape[1])[0]
            x = x if leak == "sort not undone" else x[order.argsort()]
        x = self.drop(self.across(x)[0])
        hidden = {"no key mask": None, "float mask": (~mask).to(x), "time-major attention": None}
        hidden |= {"first row's mask": ~mask[:1].expand_as(mask), "inverted mask": mask}
        x = x + self.attend(x, x, x, key_padding_mask=hidden.get(leak, ~mask))[0]
        return getattr(self, self.ends.replace("zero ", ""))(x, mask, lengths, labels)

    def pooled(self, x, mask, lengths, _):
        real, leak = mask[..., None], self.leak
        mean = (x * real).sum(1) / (x.shape[1] if leak == "wrong divisor" else lengths[:, None])
        if leak == "gradient only":
            mean = mean + x.mean(1) - x.mean(1).detach()
        largest = x.masked_fill(~real, 0 if leak == "zeros in a max" else -torch.inf).amax(1)
        last = x[:, -1] if leak == "last column" else x[torch.arange(len(x)), lengths - 1]
        scores = x[..., :1].masked_fill(~real, -3 if leak == "weak mask" else -1e9)
        weights = scores.softmax(0 if leak == "softmax over the batch" else 1)
        if leak == "masked after the softmax":
            weights = x[..., :1].softmax(1) * real
        return self.head(mean + largest + last + (weights * x).sum(1))

    def _hint(self, x, mask, lengths, labels):
        hint = x.mean(1)[:, :1] if self.leak else x[:, 0, :1]
        return self.pooled(x, mask, lengths, labels), hint

    def columns(self, *inputs):
        large, small = self._hint(*inputs)
        return torch.cat([1e6 * large, small], 1).detach()

    def classes(self, *inputs):
        scores, hint = self._hint(*inputs)
        return (scores + 1e-2 * hint).argmax(1)

    def with_object(self, *inputs):
        scores, hint = self._hint(*inputs)
        return {"scores": scores, "extra": SimpleNamespace(hint=hint)}

    def as_numpy(self, *inputs):
        scores, hint = self._hint(*inputs)
        return scores, hint.detach().numpy()

    def token_mean(self, x, mask, lengths, labels):
        labels = labels.clamp(min=0) if self.leak == "labels padded with 0" else labels
        if self.leak == "mean over padding":
            return F.cross_entropy(self.head(x).mT, labels, reduction="none").mean()
        return F.cross_entropy(self.head(x).mT, labels)

    def token_sum(self, x, mask, lengths, labels):
        return F.cross_entropy(self.head(x).mT, labels, reduction="sum")

    def class_weighted(self, x, mask, lengths, labels):
        return F.cross_entropy(self.head(x).mT, labels, 1 + torch.arange(WORDS).to(x))

    def sample_mean(self, x, mask, lengths, labels):
        scores = self.pooled(x, mask, lengths, labels)
        if self.leak == "contrastive":
            return F.cross_entropy(scores @ scores.T, torch.arange(len(scores)))
        if self.leak == "cox":
            return (scores[:, 0].logcumsumexp(0) - scores[:, 0]).mean()
        if self.leak == "broadcast targets":
            return (scores[:, :1] - labels[:, 0]).square().mean()
        loss = F.cross_entropy(scores, labels[:, 0]) + self.head.weight.square().sum()
        return {"loss": loss.sqrt() if self.leak == "root of a mean" else loss, "n": len(x)}


IN_THE_BODY = (
    "positions from the end, conv reads padding, zero-initialised branch, instance norm, centred "
    "on the batch, only in training, scaled by the padded length, rolled, view for transpose, "
    "unpacked RNN, sort not undone, time-major RNN, time-major attention, no key mask, float mask, "
    "first row's mask, inverted mask, wrong divisor, gradient only, zeros in a max, last column, "
    "weak mask, softmax over the batch, masked after the softmax"
)
LEAKS = [
    *((leak, "pooled") for leak in IN_THE_BODY.split(", ")),
    *((f"hidden in {ends}", ends) for ends in ("columns", "classes", "with_object", "as_numpy")),
    *((leak, "token_mean") for leak in ("labels padded with 0", "mean over padding")),
    *(
        (leak, "token_mean")
        for leak in ("time-major RNN", "centred on the batch", "sort not undone")
    ),
    ("time-major RNN", "token_sum"),
    *((x, "sample_mean") for x in ("contrastive", "cox", "broadcast targets", "root of a mean")),
]
RIGHT = [
    *dict.fromkeys(ends for _, ends in LEAKS),
    "class_weighted",
    "zero pooled",
    "zero token_mean",
]


def check(leak=None, ends="pooled", **options):
    return check_invariance(Tagger(leak, ends), make_samples(), COLLATE, **options)


@pytest.mark.parametrize(("leak", "ends"), LEAKS)
def test_each_planted_leak_is_caught(leak, ends):
    report = check(leak, ends)
    assert (report.ok, report.checked) == (False, True), report


@pytest.mark.parametrize("ends", RIGHT)
@pytest.mark.parametrize("lengths", [(7, 5, 3, 2), *slow((1, 4), (3, 3, 6))])
def test_no_right_model_is_blamed(ends, lengths):
    report = check_invariance(Tagger(None, ends), make_samples(lengths), COLLATE)
    assert report.ok, report


@pytest.mark.parametrize("ends", ["pooled", "token_mean"])
def test_a_collate_function_may_sort(ends):
    def collate(samples):
        return COLLATE(sorted(samples, key=lambda sample: -len(sample["ids"])))

    samples = make_samples((3, 7, 2, 5))
    assert check_invariance(Tagger(None, ends), samples, collate).ok
    assert not check_invariance(Tagger("no key mask", ends), samples, collate).ok


@pytest.mark.parametrize(
    ("leak", "ends", "layer", "words"),
    [
        ("time-major RNN", "token_mean", "across", "batch_first=True"),
        ("labels padded with 0", "token_mean", "", "padded labels. Pad them with -100"),
        ("contrastive", "sample_mean", "", "crosses the batch"),
        ("cox", "sample_mean", "", "return what goes into the loss"),
        ("only in training", "pooled", "", "in training mode"),
        ("zero-initialised branch", "pooled", "branch", "convolution"),
    ],
)
def test_the_advice_fits_the_cause(leak, ends, layer, words):
    report = check(leak, ends)
    assert (report.layer, words in str(report)) == (layer, True), report


def test_without_gradients_the_report_says_so():
    quick = check("gradient only", gradients=False)
    assert (quick.ok, quick.unseen) == (True, ("gradients",))
    assert check("conv reads padding", gradients=False).layer == "conv"


def test_a_training_mode_that_stays_random_is_named():
    generator = np.random.default_rng(0)

    def noisy(model, batch):
        return model(batch) + model.training * generator.random()

    report = check_invariance(Tagger(), make_samples(), COLLATE, forward=noisy)
    assert (report.ok, "random beyond its dropout" in str(report)) == (True, True)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y * torch.nan,
        lambda y: y.index_fill(1, torch.tensor([0]), torch.nan),
        lambda y: y.sum() * torch.nan,
        lambda y: y.abs() / 0,
        lambda y: y + (0 * y).sqrt(),
    ],
)
def test_nan_never_passes(spoil):
    report = check_invariance(Tagger(), make_samples(), COLLATE, forward=lambda m, b: spoil(m(b)))
    assert (report.ok, "NaN" in str(report)) == (False, True), report


def test_batch_norm_without_running_statistics_does_not_hide_a_wrong_batch_dim():
    def forward(model, x):
        return model[0](model[1](x.data)[0][x.mask])

    for batch_first in (True, False):
        norm = nn.BatchNorm1d(D, track_running_stats=False)
        model = nn.ModuleList([norm, nn.GRU(D, D, batch_first=batch_first)])
        samples = [torch.randn(n, D) for n in (2, 5, 3)]
        assert check_invariance(model, samples, Pad(), forward=forward).ok == batch_first


def test_the_blame_falls_on_the_norm_and_not_on_an_activation_in_place():
    net = nn.Sequential(nn.Conv1d(2, 4, 1), nn.InstanceNorm1d(4), nn.ReLU(True), nn.Conv1d(4, 2, 1))
    samples, collate = [torch.randn(2, n) for n in (4, 9)], Pad(dims=1)
    assert check_invariance(net, samples, collate, forward=lambda m, x: m(x.data)).layer == "1"


def test_the_blame_falls_on_the_last_column_and_not_on_a_causal_convolution():
    def forward(model, x):
        x = x.data
        for conv in model:
            x = conv(x)[:, :, :-2].tanh()
        return x[:, :, -1]

    net = nn.ModuleList([nn.Conv1d(2, 2, 3, padding=2) for _ in range(3)])
    samples = [torch.randn(2, n) for n in (4, 6, 7)]
    assert check_invariance(net, samples, Pad(dims=1), forward=forward).layer == ""


def test_packed_documents_that_leak_get_advice_on_their_boundaries():
    def forward(model, ids):
        x = model(ids.values)
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    samples = [sample["ids"] for sample in make_samples()]
    report = check_invariance(nn.Embedding(WORDS, D), samples, Pack(), forward=forward)
    assert "document boundaries" in str(report)


@pytest.mark.parametrize("attention", slow("sdpa", "eager"))
def test_a_real_llama_passes_with_its_mask_and_is_told_of_it_without(attention):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 20}
    config = transformers.LlamaConfig(num_attention_heads=2, attn_implementation=attention, **sizes)
    run = partial(check_invariance, transformers.LlamaForCausalLM(config), causal_lm.make_samples())

    def given(*names, **options):
        def forward(model, batch):
            return model(**{name: batch[name] for name in ("input_ids", *names)}, **options)

        return run(causal_lm.kit_collate, forward=forward)

    report = given("attention_mask", "labels", use_cache=False)
    assert report.ok, report
    report = given(use_cache=False)
    operation = {"sdpa": "scaled_dot_product_attention", "eager": "softmax"}[attention]
    assert f'is {operation}, in "model.layers.0.self_attn" (LlamaAttention)' in str(report)
    # Left padding turns the keys. That cancels out in the attention, but the cache keeps it.
    report = given("attention_mask")
    assert "['keys'], have forward leave it out" in str(report)
    assert 'is mul, in "model.layers.0.self_attn" (LlamaAttention)' in str(report)
    assert "The positions here count the padding" in str(report)
    assert "attention_mask" not in str(report).split("It is called from")[0]
    assert given("attention_mask", "position_ids").ok


@pytest.mark.slow
def test_a_real_t5_is_told_of_its_labels():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": WORDS, "d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 1}
    config = transformers.T5Config(decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)

    def collate(samples, value):
        ids, labels = (
            pad_sequence([sample[key] for sample in samples], True, padding)
            for key, padding in (("ids", 0), ("labels", value))
        )
        return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}

    right, wrong = (
        check_invariance(
            model, make_samples(), partial(collate, value=v), forward=lambda m, b: m(**b).loss
        )
        for v in (-100, 0)
    )
    assert right.ok, right
    assert "padded labels" in str(wrong)

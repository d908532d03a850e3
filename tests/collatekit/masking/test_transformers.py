"""transformers' models, tiny and with random weights, given no attention_mask."""

import pytest
import torch

from collatekit import masked

from .helpers import (
    Model,
    assert_exact,
    assert_exact_in_time,
    assert_same,
    images,
    pad_time,
    tokens,
    unsettle,
)

transformers = pytest.importorskip("transformers")

SMALL = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
TEXT = SMALL | {
    "vocab_size": 30,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "eos_token_id": 2,
    "bos_token_id": 1,
}
SPEECH = SMALL | {
    "conv_dim": (4, 4),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
}
# Many of them take a softmax or a norm in float32, whatever their dtype.
FLOAT32 = 1e-5


def build(auto, kind, **config):
    config = transformers.AutoConfig.for_model(kind, **config)
    return unsettle(getattr(transformers, auto).from_config(config)).eval()


def hidden_states(net, **options):
    return Model(lambda m, x: m.net(x, **options).last_hidden_state, net=net)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["bert", "roberta", "distilbert", "gpt2", "llama", "modernbert"])
def test_a_text_model_is_exact(kind, attention):
    net = build("AutoModel", kind, attn_implementation=attention, **TEXT)
    assert_exact_in_time(hidden_states(net), tokens(), tolerance=FLOAT32)


@pytest.mark.parametrize("kind", ["wav2vec2", "hubert", "wavlm"])
def test_a_speech_model_is_exact(kind):
    clips = [torch.randn(length).double() for length in (130, 70, 99)]
    assert_exact_in_time(hidden_states(build("AutoModel", kind, **SPEECH)), clips)


def test_a_vision_transformer_is_exact_on_mixed_sizes():
    net = build("AutoModel", "vit", image_size=16, patch_size=4, **SMALL)
    assert_exact(hidden_states(net, interpolate_pos_encoding=True), images([(8, 24), (20, 12)], 3))


@pytest.mark.parametrize(
    ("auto", "kind", "counted"),
    [
        ("AutoModelForMaskedLM", "bert", len),
        ("AutoModelForCausalLM", "gpt2", lambda labels: len(labels) - 1),
        ("AutoModelForSeq2SeqLM", "t5", len),
        ("AutoModelForSeq2SeqLM", "bart", len),
    ],
)
def test_the_loss_is_the_mean_over_real_tokens(auto, kind, counted):
    sizes = {"t5": {"num_layers": 2}, "bart": {"decoder_layers": 2, "decoder_attention_heads": 2}}
    net = build(auto, kind, decoder_start_token_id=0, **TEXT, **sizes.get(kind, {}))
    ids, labels = tokens(), tokens((3, 6, 2, 4) if "Seq2Seq" in auto else (5, 2, 7, 4))
    total = sum(
        net(x[None], labels=y[None]).loss * counted(y) for x, y in zip(ids, labels, strict=True)
    )
    together = masked(net)(pad_time(ids), labels=pad_time(labels)).loss
    assert_same(net, [together], [total / sum(map(counted, labels))], FLOAT32)


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_a_classifier_is_exact(kind):
    net = build("AutoModelForSequenceClassification", kind, **TEXT)
    assert_exact_in_time(Model(lambda m, x: m.net(x).logits, net=net), tokens(), tolerance=FLOAT32)


def test_the_loss_of_an_answers_position_is_the_mean_over_the_questions():
    net, ids = build("AutoModelForQuestionAnswering", "bert", **TEXT), tokens()
    starts = torch.tensor([1, 5, 3, 2])  # the second is past its text's end, so it is ignored

    def loss(model, x, at):
        return model(x, start_positions=at, end_positions=at).loss

    each = [loss(net, ids[i][None], starts[[i]]) for i in (0, 2, 3)]
    assert_same(net, [loss(masked(net), pad_time(ids), starts)], [sum(each) / 3])


@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_is_exact(reentrant):
    net = build("AutoModel", "llama", **TEXT).train()
    net.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_exact_in_time(hidden_states(net), tokens(), tolerance=FLOAT32)


def test_a_module_that_caches_by_length_runs_alone():
    net = build("AutoModel", "wav2vec2-conformer", position_embeddings_type="rotary", **SPEECH)
    for lengths in [(130, 70, 99), (150, 99)]:
        clips = [torch.randn(length).double() for length in lengths]
        assert_exact_in_time(hidden_states(net), clips, alone="net.encoder.embed_positions")

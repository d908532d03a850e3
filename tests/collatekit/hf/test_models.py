"""Batches that go into `model(**batch)`, and outputs that come back by sample."""

import pickle
import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close

from collatekit import CollateError, predict
from collatekit.hf import PackedCollator

from .helpers import (
    LENGTHS,
    PAD_BOTH,
    PAD_IDS,
    T5,
    alone,
    hide_prompt,
    samples_with,
    tiny,
    transformers,
)

GROUPED = {"num_key_value_heads": 1}
LINEAR = dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "head_dim"], 8)


def test_importing_hf_does_not_import_transformers():
    code = "import sys, collatekit.hf; print({'transformers', 'accelerate'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)),
        ("llama", GROUPED),
        ("qwen2", GROUPED),
        ("qwen3", GROUPED | {"head_dim": 8}),
        ("mistral", GROUPED | {"sliding_window": 4}),
    ],
)
def test_each_packed_document_gets_its_own_logits_loss_and_gradient(kind, settings, attention):
    model = tiny(kind, attention=attention, **settings).train()
    samples = [*samples_with(hide_prompt)[:4], {"input_ids": [7]}, {"input_ids": [8, 9]}]
    collate = pickle.loads(pickle.dumps(PackedCollator(model)))
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    packed = model(**{key: value.to("cpu") for key, value in collate(samples).items()})

    logits = [model(torch.tensor([sample["input_ids"]])).logits[0] for sample in samples]
    targets = [label for s in samples for label in s.get("labels", s["input_ids"])[1:]]
    loss = torch.nn.functional.cross_entropy(
        torch.cat([x[:-1] for x in logits]), torch.tensor(targets)
    )
    assert_close((packed.logits[0], packed.loss), (torch.cat(logits), loss))
    assert_close(*(torch.autograd.grad(x, list(model.parameters())) for x in (packed.loss, loss)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "task", "settings"),
    [
        ("lfm2", "CausalLM", GROUPED | {"layer_types": ["conv", "full_attention"]}),
        ("qwen3_5_text", "CausalLM", GROUPED | LINEAR | {"num_hidden_layers": 4}),
        ("bert", "MaskedLM", {}),
        ("llama", "SequenceClassification", {}),
        ("t5", "Seq2SeqLM", T5),
    ],
)
def test_a_model_that_would_mix_documents_is_refused(kind, task, settings, dtype):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    with pytest.raises(CollateError, match=r"can't pack for this .*\nFix: pad instead"):
        PackedCollator(tiny(kind, task, **settings).to(dtype))


def test_a_model_that_counts_its_own_positions_is_refused():
    model = tiny("gpt2")
    model.transformer.wpe.register_forward_pre_hook(lambda _, x: torch.arange(x[0].shape[1])[None])
    with pytest.raises(CollateError, match="positions from 0"):
        PackedCollator(model)


def test_a_frozen_model_in_half_precision_is_accepted():
    collate = PackedCollator(tiny("llama").bfloat16().requires_grad_(False))
    sample = {"input_ids": [3, 4], "attention_mask": [1, 1], "text": "as tokenizers leave it"}
    assert collate([sample, sample])["labels"].tolist() == [[-100, 4, -100, 4]]


@pytest.mark.parametrize(
    ("sample", "field"),
    [
        ({"text": "a"}, "input_ids"),
        ({"input_ids": torch.ones(1, 2).long()}, "input_ids"),
        ({"input_ids": [3, 4], "labels": [4]}, "labels"),
        ({"input_ids": [3, 4], "labels": 1}, "labels"),
        ({"input_ids": [3, 0], "attention_mask": [1, 0]}, "attention_mask"),
        ({"input_ids": [3, 4], "completion_mask": [0, 1]}, "completion_mask"),
    ],
)
def test_a_sample_that_can_not_be_packed_is_named(sample, field):
    with pytest.raises(CollateError, match=f'field "{field}": sample 1 .*\nFix: '):
        PackedCollator(tiny("gpt2"))([{"input_ids": [5]}, sample])


def tokenizers_own(samples):
    return transformers.BatchEncoding(PAD_IDS(samples))


@pytest.mark.parametrize(
    ("kind", "task", "labels", "collate"),
    [
        ("bert", "SequenceClassification", None, PAD_IDS),
        ("bert", "TokenClassification", None, tokenizers_own),
        ("gpt2", "CausalLM", hide_prompt, PAD_BOTH),
        ("t5", "Seq2SeqLM", lambda row: row[: row[0] % 5 + 1], PAD_BOTH),
    ],
)
@pytest.mark.filterwarnings("ignore:predict leaves out the loss")
def test_predict_gives_each_sample_its_own_output(kind, task, labels, collate):
    # As many classes as the longest sample has tokens, which must not be cut as padding.
    model = tiny(kind, task, num_labels=12, output_hidden_states=True, **T5 if kind == "t5" else {})
    samples = samples_with(labels)
    results = predict(model, samples, collate, sizes=LENGTHS, batch_size=3)
    for result, sample in zip(results, samples, strict=True):
        own = alone(model, sample)
        assert type(result) is type(own)
        assert_close(result.logits, own.logits[0])
        name = "encoder_hidden_states" if kind == "t5" else "hidden_states"
        assert_close(result[name], tuple(layer[0] for layer in own[name]))


def test_predict_says_that_it_leaves_out_the_mean_loss():
    with pytest.warns(UserWarning, match="leaves out the loss"):
        [result] = predict(tiny("gpt2"), samples_with(hide_prompt)[:1], PAD_BOTH)
    assert list(result) == ["logits"]

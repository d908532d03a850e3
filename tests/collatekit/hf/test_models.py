"""Batches that go into `model(**batch)`, and outputs that come back by sample."""

import pickle
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

from collatekit import Collate, CollateError, Pad, predict
from collatekit.hf import PackedCollator, version
from tests.helpers import ROOT

from .helpers import (
    LENGTHS,
    MASKS,
    NO_DROPOUT,
    PAD_BOTH,
    PAD_IDS,
    T5,
    alone,
    hide_prompt,
    pretrained,
    samples_with,
    tiny,
    transformers,
)

TEXTS = ["Ada lives in London.", "No.", "It rained in Paris all day long.", "Why not?"]
GROUPED = {"num_key_value_heads": 1}
LLAMA4 = GROUPED | {"head_dim": 8, "intermediate_size_mlp": 16, "num_local_experts": 2}
LLAMA4["no_rope_layers"] = [1, 0]
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
LONGROPE |= {"original_max_position_embeddings": 8, "factor": 2.0}
DYNAMIC = {"rope_type": "dynamic", "factor": 2.0}
LINEAR = dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "head_dim"], 8)


@pytest.mark.slow
def test_importing_hf_does_not_import_transformers():
    code = "import sys, collatekit.hf; print({'transformers', 'accelerate'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("eager", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", NO_DROPOUT),
        ("llama", GROUPED),
        ("qwen2", GROUPED),
        ("qwen3", GROUPED | {"head_dim": 8}),
        ("mistral", GROUPED | {"sliding_window": 4}),
        ("llama4_text", LLAMA4 | {"attention_chunk_size": 4}),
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


def test_experts_that_report_their_own_loss_are_accepted():
    model = tiny("mixtral", output_router_logits=True, **GROUPED)
    samples = samples_with(None)[:3]
    expected = torch.cat([alone(model, sample).logits for sample in samples], dim=1)
    assert_close(model(**PackedCollator(model)(samples)).logits, expected)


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
        ({"input_ids": [3, 4], "label_ids": [4]}, "label_ids"),
        ({"input_ids": [3, 4], "shift_labels": [4, -100]}, "shift_labels"),
        ({"input_ids": [3, 4], "seq_lengths": [1, 1]}, "seq_lengths"),
        ({"input_ids": [3, 0], "attention_mask": [1, 0]}, "attention_mask"),
        ({"input_ids": [3, 4], "loss_mask": [0, 1]}, "loss_mask"),
        ({"input_ids": [3, 4], "position_ids": [0, 0]}, "position_ids"),
        ({"input_ids": [3, 4], "completion_mask": [1]}, "completion_mask"),
        ({"input_ids": [3, 4]}, "completion_mask"),
    ],
)
def test_a_sample_that_can_not_be_packed_is_named(sample, field):
    with pytest.raises(CollateError, match=f'field "{field}": sample 1 .*\nFix: '):
        PackedCollator(tiny("gpt2"))([{"input_ids": [5], "completion_mask": [1]}, sample])


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks"])
def test_a_mask_of_the_loss_hides_labels(mask):
    samples = [
        {"input_ids": [3, 4, 5], mask: [0, 0, 1]},
        {"input_ids": [6, 7, 8], mask: [True, True, True], "labels": [6, -100, 9]},
    ]
    labels = PackedCollator(tiny("gpt2"))(samples)["labels"]
    assert labels.tolist() == [[-100, -100, 5, -100, -100, 9]]


def test_labels_may_have_transformers_other_names_and_a_class_is_none():
    hidden = [{name: [-100, -100, 5]} for name in ("label_ids", "label")]
    samples = [{"input_ids": [3, 4, 5]} | x for x in [*hidden, {"label": 1}, {"label": "pos"}]]
    labels = PackedCollator(tiny("gpt2"))(samples)["labels"]
    assert labels.view(4, 3).tolist() == [[-100, -100, 5]] * 2 + [[-100, 4, 5]] * 2


def test_the_advice_for_a_classifier_works():
    model = tiny("llama", "SequenceClassification", pad_token_id=1)
    with pytest.raises(CollateError, match=r"Collate\({'input_ids': Pad\(pad_id\)}, plain=True"):
        PackedCollator(model)
    collate = Collate({"input_ids": Pad(model.config.pad_token_id)}, plain=True, masks=MASKS)
    samples = samples_with(lambda row: row[0] % 2)
    losses = torch.stack([alone(model, sample).loss for sample in samples])
    assert_close(model(**collate(samples)).loss, losses.mean())


def test_token_types_are_packed_for_a_model_that_reads_them():
    model = tiny("gpt2")
    samples = [s | {"token_type_ids": s["input_ids"][::-1]} for s in samples_with(None)[:3]]
    expected = torch.cat([alone(model, sample).logits for sample in samples], dim=1)
    assert_close(model(**PackedCollator(model)(samples)).logits, expected)


@pytest.mark.parametrize(
    ("kind", "settings", "longest"),
    [
        ("llama", GROUPED | {"rope_parameters": DYNAMIC, "max_position_embeddings": 8}, 8),
        ("llama", GROUPED | {"rope_parameters": LONGROPE, "max_position_embeddings": 16}, 8),
        ("llama4_text", LLAMA4 | {"floor_scale": 12}, 8),
    ],
)
def test_a_row_is_refused_from_the_length_at_which_it_would_be_wrong(kind, settings, longest):
    model = tiny(kind, initializer_range=0.5, **settings)
    collate, short = PackedCollator(model), {"input_ids": [5, 6, 7]}
    expected = alone(model, short).logits[0]

    fitting, too_long = ({"input_ids": [4] * length} for length in (longest, longest + 1))
    assert_close(model(**collate([fitting, short])).logits[0, -3:], expected, atol=1e-4, rtol=0)
    with pytest.raises(CollateError, match=r"can't .* tokens.*\nFix: "):
        collate([too_long, short])
    rows = collate([too_long]), collate([short])
    row = {name: torch.cat([x[name] for x in rows], 1) for name in ("input_ids", "position_ids")}
    assert (model(**row, use_cache=False).logits[0, -3:] - expected).abs().max() > 1e-3


def emptied(model):
    """As DeepSpeed leaves the weights between steps."""
    for weight in model.parameters():
        weight.data = torch.empty(0)
    return model


def not_a_number(model):
    """As memory that no weights were loaded into may be."""
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
    return model


@pytest.mark.parametrize("unload", [lambda model: model.to("meta"), emptied, not_a_number])
def test_a_model_without_its_weights_is_judged_by_its_architecture(unload):
    model, samples = tiny("llama"), samples_with(None)[:3]
    collate = PackedCollator(unload(tiny("llama")))
    expected = torch.cat([alone(model, sample).logits for sample in samples], dim=1)
    assert_close(model(**collate(samples)).logits, expected)
    with pytest.raises(CollateError, match="cross from one document"):
        PackedCollator(unload(tiny("lfm2", **GROUPED, layer_types=["conv", "full_attention"])))


@pytest.mark.slow
def test_pretrained_distilgpt2_packs_in_float16():
    model, tokenizer = pretrained("distilbert/distilgpt2", "CausalLM", dtype=torch.float16)
    samples = [{"input_ids": tokenizer.encode(text)} for text in TEXTS[:2]]
    packed = model(**PackedCollator(model)(samples)).logits
    expected = torch.cat([alone(model, sample).logits for sample in samples], dim=1)
    assert_close(packed, expected, atol=0, rtol=2e-2)


@pytest.mark.parametrize(("installed", "is_refused"), [("4.57.6", True), ("5.100.0.dev0", False)])
def test_an_old_transformers_is_refused_on_import(installed, is_refused, monkeypatch):
    monkeypatch.setattr(version.metadata, "version", lambda _: installed)
    monkeypatch.delitem(sys.modules, "collatekit.hf")
    monkeypatch.setattr("collatekit.hf", sys.modules["collatekit"].hf)  # to be put back
    with pytest.raises(ImportError, match="Fix: pip install") if is_refused else nullcontext():
        __import__("collatekit.hf")
    assert f'"transformers>={version.LOWEST}"' in (ROOT / "pyproject.toml").read_text()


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


def to_width(values, filler, width=8):
    return values + [filler] * (width - len(values))


def with_padded_text(ids, **others):
    return {"input_ids": to_width(ids, 0), "attention_mask": to_width([1] * len(ids), 0)} | others


@pytest.mark.parametrize("form", ["labels", "decoder's mask", "collated", "collated with ids"])
@pytest.mark.filterwarnings("ignore:predict leaves out the loss", "error:predict ran")
def test_predict_cuts_a_target_by_its_own_length(form):
    model = tiny("t5", "Seq2SeqLM", **T5)
    pairs = [([5] * a, [7] * b) for a, b in [(3, 2), (4, 5), (3, 8), (8, 3), (2, 2)] * 4]
    own = [{"input_ids": source, "labels": target} for source, target in pairs]

    def collate(samples):  # as DataCollatorForSeq2Seq(pad_to_multiple_of=8) does
        rules = {"input_ids": Pad(size=8), "labels": Pad(-100, size=8)}
        batch = Collate(rules, plain=True, masks=MASKS)(samples)
        if form == "collated with ids":
            batch["decoder_input_ids"] = model._shift_right(batch["labels"])
        return batch

    samples = [with_padded_text(source, labels=to_width(target, -100)) for source, target in pairs]
    if form == "decoder's mask":
        for sample, (_, target) in zip(samples, pairs, strict=True):
            del sample["labels"]
            sample["decoder_input_ids"] = to_width([0, *target[:-1]], 0)
            sample["decoder_attention_mask"] = to_width([1] * len(target), 0)
    arguments = (own, collate) if form.startswith("collated") else (samples, Collate())
    results = predict(model, *arguments)
    assert_close([x.logits for x in results], [alone(model, sample).logits[0] for sample in own])


@pytest.mark.parametrize(
    ("kind", "task", "labels"),
    [
        ("bert", "SequenceClassification", lambda ids: to_width([1.0], 0.0)),
        ("bert", "TokenClassification", lambda ids: to_width([1] * (len(ids) - 1), -100)),
        ("gpt2", "CausalLM", lambda ids: to_width(ids, 0)),
    ],
)
@pytest.mark.filterwarnings("ignore:predict leaves out the loss", "error:predict ran")
def test_predict_takes_any_labels_that_are_as_wide_as_the_padded_text(kind, task, labels):
    model, texts = tiny(kind, task, num_labels=8), [[5, 6, 7], [8, 9], [4] * 8]
    results = predict(model, [with_padded_text(x, labels=labels(x)) for x in texts], Collate())
    expected = [alone(model, {"input_ids": ids}).logits[0] for ids in texts]
    assert_close([result.logits for result in results], expected)


@pytest.mark.filterwarnings("ignore:predict leaves out the loss", "error:predict ran")
def test_predict_keeps_the_one_row_of_a_packed_batch():
    model, samples = tiny("llama"), samples_with(None)
    results = predict(model, samples, PackedCollator(model))
    assert_close([x.logits for x in results], [alone(model, sample).logits for sample in samples])


def test_predict_says_that_it_leaves_out_the_mean_loss():
    with pytest.warns(UserWarning, match="leaves out the loss"):
        [result] = predict(tiny("gpt2"), samples_with(hide_prompt)[:1], PAD_BOTH)
    assert list(result) == ["logits"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "task", "pad", "is_quick"),
    [
        ("distilbert/distilgpt2", "SequenceClassification", Pad(49), True),
        ("distilbert/distilgpt2", "SequenceClassification", Pad(), False),
        ("distilbert/distilgpt2", "CausalLM", Pad(side="left"), False),
        ("google-t5/t5-small", "TextEncoding", Pad(), True),
    ],
)
def test_predict_is_exact_on_pretrained_models(name, task, pad, is_quick, recwarn):
    model, tokenizer = pretrained(name, task, pad_token_id=49)
    samples = [{"input_ids": tokenizer.encode(text)} for text in TEXTS]
    results = predict(model, samples, Collate({"input_ids": pad}, plain=True, masks=MASKS))
    expected = [alone(model, sample)[0][0] for sample in samples]
    assert_close([result[0] for result in results], expected, atol=1e-3, rtol=1e-4)
    assert sum("predict ran" in str(x.message) for x in recwarn) == (not is_quick)


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
def test_a_peft_model_predicts_and_packs(task_type):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type=task_type, target_modules=["q_proj"], init_lora_weights=False)
    model, samples = peft.get_peft_model(tiny("llama"), lora).eval(), samples_with(None)
    expected = [alone(model, sample).logits[0] for sample in samples]
    assert_close([result.logits for result in predict(model, samples, PAD_IDS)], expected)
    assert_close(model(**PackedCollator(model)(samples)).logits[0], torch.cat(expected))


def test_a_lora_that_starts_at_its_invocation_tokens_is_not_packed():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["v_proj"], alora_invocation_tokens=[20]
    )
    with pytest.raises(CollateError, match=r"activated LoRA.*\nFix: pad instead"):
        PackedCollator(peft.get_peft_model(tiny("llama"), lora))

"""`masks=` in a transformers script: with `Trainer` and its collators, peft and `generate`."""

import copy

import pytest
import torch

from collatekit import Pad, UnsupportedOperation, masked

from .helpers import assert_same, tokens
from .test_transformers import FLOAT32, SPEECH, TEXT, build, transformers

pytest.importorskip("accelerate")
tokenizers = pytest.importorskip("tokenizers")

IDS = {"input_ids": "attention_mask"}
LENGTHS = (5, 2, 7, 4, 3, 6)
T5 = {"num_layers": 1, "decoder_start_token_id": 0, "dropout_rate": 0.0}
NO_DROPOUT = {
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "t5": T5,
}


def text_model(task, kind, **config):
    return build(f"AutoModelFor{task}", kind, **TEXT, **NO_DROPOUT.get(kind, {}), **config)


def tokenizer(side="right"):
    words = tokenizers.models.WordLevel({str(n): n for n in range(30)}, unk_token="1")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", padding_side=side
    )


def texts(labels_of):
    ids = [x.tolist() for x in tokens(LENGTHS)]
    return [{"input_ids": x, "attention_mask": [1] * len(x), "labels": labels_of(x)} for x in ids]


def classification():
    samples = texts(lambda ids: ids[0] % 2)
    samples = [x | {"token_type_ids": [n % 2 for n in x["input_ids"]]} for x in samples]
    collator = transformers.DataCollatorWithPadding(tokenizer(), pad_to_multiple_of=8)
    masks = IDS | {"token_type_ids": "attention_mask"}
    return text_model("SequenceClassification", "bert"), masks, samples, collator


def tagging():
    samples = texts(lambda ids: [n % 2 for n in ids[:-1]] + [-100])
    collator = transformers.DataCollatorForTokenClassification(tokenizer())
    masks = IDS | {"labels": "attention_mask"}
    return text_model("TokenClassification", "bert"), masks, samples, collator


def causal():
    samples = texts(lambda ids: [-100] * (len(ids) // 2) + ids[len(ids) // 2 :])  # a prompt
    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    return text_model("CausalLM", "gpt2"), IDS | {"labels": -100}, samples, collator


def translation():
    model, samples = text_model("Seq2SeqLM", "t5"), texts(lambda ids: (ids * 2)[: 2 + ids[0] % 3])
    masks = IDS | {"labels": -100, "decoder_input_ids": "labels"}
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), masked(model, masks=masks))
    return model, masks, samples, collator


def collate_clips(samples):
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    clips = [{"input_values": sample["input_values"]} for sample in samples]
    batch = extractor.pad(clips, return_tensors="pt")
    batch["input_values"] = batch["input_values"].double()
    batch["labels"] = Pad(-100)([sample["labels"] for sample in samples]).data
    return batch


def speech():
    rates = ["hidden", "activation", "attention", "feat_proj", "final"]
    quiet = {f"{name}_dropout": 0.0 for name in rates} | {"layerdrop": 0.0}
    model = build("AutoModelForCTC", "wav2vec2", apply_spec_augment=False, **SPEECH, **quiet)
    clips = [torch.randn(n * 20 + 50).tolist() for n in LENGTHS]
    labels = tokens((2, 1, 3, 3, 1, 2))
    samples = [
        {"input_values": x, "labels": y.tolist()} for x, y in zip(clips, labels, strict=True)
    ]
    return model, {"input_values": "attention_mask", "labels": -100}, samples, collate_clips


TASKS = [classification, tagging, causal, translation, speech]


def trainer_for(model, samples, collator, folder, kind=None, **settings):
    settings = {
        "per_device_train_batch_size": 3,
        "per_device_eval_batch_size": 3,
        "optim": "sgd",
        "learning_rate": 0.05,
        "lr_scheduler_type": "constant",
        "num_train_epochs": 2,
        "save_strategy": "epoch",
        "report_to": "none",
        "disable_tqdm": True,
        "use_cpu": True,
    } | settings
    arguments = transformers.Seq2SeqTrainingArguments(folder, **settings)
    kind = kind or transformers.Trainer
    return kind(model, arguments, collator, train_dataset=samples, eval_dataset=samples)


def loss_from_each_alone(model, samples, collator, task):
    """The batch's loss, from each sample's own and the number of terms in it."""
    losses, counts = [], []
    for sample in samples:
        batch = collator([sample])
        if task is classification:  # its collator pads even one sample
            batch = {k: torch.tensor([sample[k]]) for k in batch}
        losses.append(model(**batch).loss)
        counts.append(int((batch["labels"] != -100).sum()))
    if task is speech:
        return sum(losses)
    return sum(loss * n for loss, n in zip(losses, counts, strict=True)) / sum(counts)


@pytest.mark.parametrize("task", TASKS)
def test_a_collators_batch_gives_the_loss_of_its_samples_alone(task):
    model, masks, samples, collator = task()
    batch = collator(samples)
    output = masked(model.train(), masks=masks)(**batch)
    assert output.logits.shape == model(**batch).logits.shape
    expected = loss_from_each_alone(model, samples, collator, task)
    assert_same(model, [output.loss.double()], [expected.double()], FLOAT32 * 10)


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_trainer_trains_predicts_resumes_and_saves(task, tmp_path):
    model, masks, samples, collator = task()
    by_hand, resumed = copy.deepcopy(model), copy.deepcopy(model)
    whole = {"per_device_train_batch_size": len(samples), "max_grad_norm": 0}
    trainer = trainer_for(masked(model, masks=masks), samples, collator, tmp_path, **whole)
    trainer.train()

    optimizer = torch.optim.SGD(by_hand.parameters(), 0.05)
    for _ in range(2):
        optimizer.zero_grad()
        loss_from_each_alone(by_hand, samples, collator, task).backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), by_hand.state_dict(), rtol=0, atol=1e-4)

    assert trainer.evaluate()["eval_loss"] > 0
    predictions = trainer.predict(samples).predictions
    logits = predictions[0] if isinstance(predictions, tuple) else predictions
    for sample, together in zip(samples, logits, strict=True):
        alone = model(**{k: torch.tensor([x]) for k, x in cast(sample).items()}).logits[0]
        torch.testing.assert_close(torch.tensor(together[: len(alone)]), alone, rtol=0, atol=1e-5)

    again = trainer_for(masked(resumed, masks=masks), samples, collator, tmp_path / "b", **whole)
    again.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.state_dict(), model.state_dict())

    trainer.save_model(tmp_path / "saved")
    loaded = type(model).from_pretrained(tmp_path / "saved")
    assert loaded.config.architectures == [type(model).__name__]
    torch.testing.assert_close(loaded.state_dict(), model.state_dict())


def cast(sample):
    """Audio in float64, as the model is."""
    clip = sample.get("input_values")
    return sample if clip is None else {"input_values": torch.tensor(clip).double().numpy()}


@pytest.mark.slow
def test_gradient_accumulation_gives_the_step_of_one_batch(tmp_path):
    model, masks, samples, collator = causal()
    other = copy.deepcopy(model)
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}
    trainer_for(masked(model, masks=masks), samples, collator, tmp_path, **settings).train()
    trainer_for(other, samples, collator, tmp_path, per_device_train_batch_size=6).train()
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("side", "pad_label", "fix"),
    [("right", 0, "pad the labels with -100"), ("left", -100, 'padding_side = "right"')],
)
def test_a_count_of_labels_that_depends_on_the_padding_is_refused(side, pad_label, fix):
    wrapped = masked(text_model("CausalLM", "gpt2"), masks=IDS | {"labels": "attention_mask"})
    ids = Pad(side=side)(tokens())
    labels = ids.data.masked_fill(~ids.mask, pad_label)
    count = (labels[:, 1:] != -100).sum()  # as Trainer has it
    with pytest.raises(UnsupportedOperation, match=fix):
        wrapped(ids.data, attention_mask=ids.mask, labels=labels, num_items_in_batch=count)


@pytest.mark.parametrize(
    ("task", "masks", "entry"),
    [
        (classification, IDS, '"token_type_ids": "attention_mask"'),
        (tagging, IDS, '"labels": "attention_mask"'),
        (tagging, IDS | {"labels": -100}, '"labels": "attention_mask"'),
        (translation, IDS | {"labels": -100}, '"decoder_input_ids": "labels"'),
    ],
)
def test_a_missing_or_wrong_entry_is_refused_with_the_right_one(task, masks, entry):
    model, _, samples, collator = task()
    with pytest.raises(UnsupportedOperation, match=f"Fix: use masks=.*{entry}"):
        masked(model, masks=masks)(**collator(samples))


def test_a_prompt_that_is_padded_on_the_left_needs_no_position_ids():
    model, prompts = text_model("CausalLM", "gpt2"), tokens()
    batch = Pad(side="left")(prompts)
    logits = masked(model, masks=IDS)(batch.data, attention_mask=batch.mask.long()).logits
    assert_same(
        model, list(logits[:, -1]), [model(x[None]).logits[0, -1] for x in prompts], FLOAT32
    )


def test_answer_positions_that_count_the_padding_are_refused():
    wrapped = masked(text_model("QuestionAnswering", "bert"), masks=IDS)
    ids, last = Pad(side="left")(tokens()), torch.full((4,), 6)
    with pytest.raises(UnsupportedOperation, match="count the padding on the left"):
        wrapped(ids.data, ids.mask, start_positions=last, end_positions=last)


def with_lora(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    return peft.get_peft_model(model, config)


ORDERS = {
    "lora inside": lambda model, masks: masked(with_lora(model), masks=masks),
    "lora outside": lambda model, masks: with_lora(masked(model, masks=masks)),
}


@pytest.mark.parametrize("order", ORDERS)
def test_lora_works_on_either_side(order):
    model, prompts = text_model("CausalLM", "llama"), tokens()
    both = ORDERS[order](model, IDS)
    batch = Pad(side="left")(prompts)
    inputs = {"input_ids": batch.data, "attention_mask": batch.mask.long()}
    alone = [model(x[None]).logits[0] for x in prompts]  # peft has put its layers into `model`
    for logits in (batch.with_data(both(**inputs).logits), both(input_ids=batch).logits):
        torch.testing.assert_close(logits.unbind(), alone, rtol=0, atol=FLOAT32)
    assert not both(**inputs).logits[~batch.mask].any()
    assert_same(model, batch.with_data(both(**inputs).logits).unbind(), alone, FLOAT32)

    new = both.generate(**inputs, max_new_tokens=2, min_new_tokens=2)[:, -2:]
    each = [model.generate(x[None], max_new_tokens=2, min_new_tokens=2)[0, -2:] for x in prompts]
    assert torch.equal(new, torch.stack(each))


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_trainer_saves_an_adapter_that_peft_loads(order, tmp_path):
    peft, (_, masks, samples, collator) = pytest.importorskip("peft"), causal()
    model = text_model("CausalLM", "llama")
    base, ids = copy.deepcopy(model), torch.tensor([samples[0]["input_ids"]])
    trainer = trainer_for(ORDERS[order](model, masks), samples, collator, tmp_path)
    before = model(ids).logits
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "saved")
    assert not torch.allclose(model(ids).logits, before)
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "num_return_sequences": 2}])
def test_generate_gives_each_prompt_what_it_gives_alone(side, options):
    model, prompts = text_model("CausalLM", "gpt2"), tokens()
    options = options | {"max_new_tokens": 4, "repetition_penalty": 2.0}
    batch = Pad(side=side)(prompts)
    alone = [(x, row) for x in prompts for row in model.generate(x[None], **options)]

    as_padded = masked(model).generate(batch, **options)
    assert [row.tolist() for row in as_padded.unbind()] == [row.tolist() for _, row in alone]

    plain = masked(model, masks=IDS).generate(batch.data, attention_mask=batch.mask, **options)
    assert torch.equal(plain[:: len(plain) // len(prompts), :7], batch.data)
    for new, (prompt, row) in zip(plain[:, 7:].tolist(), alone, strict=True):
        own = row[len(prompt) :].tolist()
        assert new == own + [0] * (len(new) - len(own))


@pytest.mark.parametrize(
    "options",
    [{"return_dict_in_generate": True}, {"prefix_allowed_tokens_fn": lambda row, ids: [3, 4]}],
)
def test_what_generate_cannot_join_is_refused_with_a_line_that_works(options):
    model, prompts = text_model("CausalLM", "gpt2"), tokens()
    batch, options = Pad(side="left")(prompts), options | {"max_new_tokens": 2}
    input_ids, attention_mask = batch.data, batch.mask.long()
    with pytest.raises(UnsupportedOperation) as refusal:
        masked(model, masks=IDS).generate(input_ids, attention_mask=attention_mask, **options)
    assert (
        "[model.generate(ids[mask.bool()][None], **options) for ids, mask in zip(input_ids, "
        "attention_mask)]"
    ) in str(refusal.value)
    for ids, mask, prompt in zip(input_ids, attention_mask, prompts, strict=True):
        advised = model.generate(ids[mask.bool()][None], **options)
        assert torch.equal(advised[0], model.generate(prompt[None], **options)[0])


@pytest.mark.slow
def test_seq2seq_trainer_predicts_with_generate(tmp_path):
    model, masks, samples, collator = translation()
    wrapped, kind = masked(model, masks=masks), transformers.Seq2SeqTrainer
    trainer = trainer_for(wrapped, samples, collator, tmp_path, kind, predict_with_generate=True)
    predictions = trainer.predict(samples, max_length=5).predictions
    for sample, row in zip(samples, predictions.tolist(), strict=True):
        alone = model.generate(torch.tensor([sample["input_ids"]]), max_length=5)[0].tolist()
        assert row[: len(alone)] == alone


@pytest.mark.slow
def test_pretrained_wav2vec2_is_cured_though_its_own_mask_does_not_cure_it(tmp_path):
    name = "facebook/wav2vec2-base-960h"
    try:
        # Two of its twelve layers show the leak, which is in the convolutions before them.
        model = transformers.AutoModelForCTC.from_pretrained(name, num_hidden_layers=2)
    except OSError as error:
        pytest.skip(f"the model hub can't be reached: {error}")
    samples = [{"input_values": torch.randn(n).tolist(), "labels": [5, 6]} for n in (9000, 4000)]

    def collate(samples):
        batch = collate_clips(samples)
        return {**batch, "input_values": batch["input_values"].float()}

    wrapped = masked(model, masks={"input_values": "attention_mask", "labels": -100})
    alone = model(torch.tensor([samples[1]["input_values"]])).logits[0]
    with_its_mask = model(**collate(samples)).logits[1, : len(alone)]
    assert (with_its_mask - alone).norm() > 0.1 * alone.norm()

    trainer = trainer_for(wrapped, samples, collate, tmp_path, max_steps=1, save_strategy="no")
    together = torch.tensor(trainer.predict(samples).predictions[1, : len(alone)])
    torch.testing.assert_close(together, alone, rtol=0, atol=1e-3)

    with pytest.raises(UnsupportedOperation, match='alone="wav2vec2"'):  # at SpecAugment
        wrapped.train()(**collate(samples))
    wrapped.config.apply_spec_augment = False
    before = model.lm_head.weight.clone()
    trainer.train()
    trainer.save_model(tmp_path)
    loaded = transformers.AutoModelForCTC.from_pretrained(tmp_path)
    assert torch.equal(loaded.lm_head.weight, model.lm_head.weight)
    assert (loaded.lm_head.weight - before).abs().max() > 0

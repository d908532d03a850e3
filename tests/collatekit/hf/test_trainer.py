import json
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from collatekit import Collate, CollateError, Pad
from collatekit.hf import PackedCollator, TokenBudget
from tests.ranks.helpers import torchrun

from .checks import CHECKS
from .helpers import (
    MASKS,
    PAD_BOTH,
    PAD_IDS,
    T5,
    alone,
    hide_prompt,
    make_trainer,
    samples_with,
    tiny,
    transformers,
)

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = samples_with(lambda row: row[0] % 2)


def classifier(folder, **options):
    return make_trainer(tiny("bert", "SequenceClassification"), PAD_IDS, folder, **options)


@pytest.mark.parametrize("check", CHECKS)
def test_in_one_process(check, tmp_path):
    check(tmp_path)


@pytest.mark.slow
def test_in_two_processes(tmp_path):
    pytest.importorskip("accelerate")
    assert torchrun("tests.collatekit.hf.checks", tmp_path).count("passed in 2 processes") == 2


def test_a_hub_data_set_loses_its_unused_columns_and_metrics_can_go_by_batch(tmp_path):
    dataset = pytest.importorskip("datasets").Dataset.from_list(
        [s | {"text": "a"} for s in SAMPLES]
    )
    seen = []

    def count(batch, compute_result):
        seen.append(len(batch.label_ids))
        return {"samples": sum(seen)} if compute_result else None

    settings = {"batch_eval_metrics": True}
    trainer = classifier(
        tmp_path, settings=settings, eval_dataset={"a": dataset}, compute_metrics=count
    )
    assert trainer.evaluate()["eval_a_samples"] == len(SAMPLES)


def test_what_can_not_be_batched_is_named(tmp_path):
    with pytest.raises(CollateError, match=r"sample 3 has size 12.*\nFix: raise the budget to 12"):
        classifier(tmp_path, budget=11, train_dataset=SAMPLES).train()
    with pytest.raises(CollateError, match=r"no 'input_ids'.*\nFix: tokenize"):
        classifier(tmp_path).predict([{"text": "a"}])
    with pytest.raises(ValueError, match="eval_do_concat_batches=True"):
        classifier(tmp_path, settings={"eval_do_concat_batches": False}).predict(SAMPLES)
    with pytest.raises(CollateError, match="can't sort an output"):
        classifier(tmp_path, preprocess_logits_for_metrics=lambda x, _: x[:1]).predict(SAMPLES)
    with pytest.raises(TypeError, match="must come first"):
        type("Ignored", (transformers.Trainer, TokenBudget), {})


def test_a_stream_and_a_model_split_over_processes_are_refused(tmp_path):
    stream = pytest.importorskip("datasets").Dataset.from_list(SAMPLES).to_iterable_dataset()
    trainer = classifier(tmp_path)
    with pytest.raises(CollateError, match="is a stream"):
        trainer.predict(stream)
    usual = transformers.Trainer.get_test_dataloader(trainer, SAMPLES)
    trainer.accelerator = SimpleNamespace(
        parallelism_config=SimpleNamespace(non_data_parallel_size=2)
    )
    with pytest.raises(ValueError, match="data-parallel only"):
        trainer._loader(usual, [], [])


class Prior(nn.Module):
    """It can't see the text, so the best that it can learn is each class's share."""

    def __init__(self):
        super().__init__()
        self.logits = nn.Parameter(torch.zeros(2))

    def forward(self, input_ids, attention_mask, labels=None):
        logits = self.logits.expand(len(input_ids), 2)
        if labels is None:
            return {"logits": logits}
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("own_loss", [pytest.param(False, marks=pytest.mark.slow), True])
def test_two_equal_classes_of_unequal_length_give_an_even_prior_despite_clipping(
    own_loss, tmp_path
):
    def loss(outputs, labels, num_items_in_batch):
        total = nn.functional.cross_entropy(outputs["logits"], labels, reduction="sum")
        return total / num_items_in_batch

    samples = [{"input_ids": [1] * (4, 40)[i % 2], "labels": i % 2} for i in range(80)]
    settings = {"learning_rate": 0.03, "num_train_epochs": 12}
    options = {"train_dataset": samples, "compute_loss_func": loss if own_loss else None}
    model = Prior()
    make_trainer(model, PAD_IDS, tmp_path, 80, settings=settings, **options).train()
    assert model.logits.softmax(0)[1].item() == pytest.approx(0.5, abs=0.04)

    settings = {"learning_rate": 0, "max_steps": 3, "gradient_accumulation_steps": 2}
    trainer = make_trainer(Prior(), PAD_IDS, tmp_path, 80, settings=settings, **options)
    assert trainer.train().training_loss == pytest.approx(math.log(2))


@pytest.mark.parametrize(("action", "size"), [("train", None), ("evaluate", 12)])
def test_a_decoder_classifier_is_refused_with_another_pad_id_and_exact_with_its_own(
    action, size, tmp_path
):
    model = tiny("gpt2", "SequenceClassification", pad_token_id=1)

    def trainer(pad_id):
        collate = Collate({"input_ids": Pad(pad_id, size=size)}, plain=True, masks=MASKS)
        return make_trainer(model, collate, tmp_path, train_dataset=SAMPLES, eval_dataset=SAMPLES)

    with pytest.raises(CollateError, match=r"sample 2 alone.*\nFix: pad input_ids with Pad\(1\)"):
        getattr(trainer(0), action)()
    expected = torch.cat([alone(model.eval(), sample).logits for sample in SAMPLES])
    torch.testing.assert_close(trainer(1).predict(SAMPLES).predictions, expected.numpy())


@pytest.mark.parametrize(
    ("kind", "collate"),
    [
        ("bert", Collate({"input_ids": Pad()}, plain=True)),
        ("bert", Collate({"input_ids": Pad(side="left")}, plain=True, masks=MASKS)),
        ("fnet", PAD_IDS),
    ],
)
def test_any_other_way_of_reading_the_padding_is_refused(kind, collate, tmp_path):
    model = tiny(kind, "SequenceClassification", initializer_range=0.5)
    with pytest.raises(CollateError, match="Fix: see that the batch has an attention_mask"):
        make_trainer(model, collate, tmp_path).predict(SAMPLES)


def padding(ids_side, labels_side, filler=-100):
    def collate(samples):
        batch = Collate({"input_ids": Pad(side=ids_side)}, plain=True, masks=MASKS)(
            [{"input_ids": sample["input_ids"]} for sample in samples]
        )
        labels = Pad(side=labels_side, value=-100)([sample["labels"] for sample in samples])
        return batch | {"labels": labels.data.masked_fill(~labels.mask, filler)}

    return collate


def mean_loss_alone(model, samples, first=1):
    targets = [sum(label != -100 for label in sample["labels"][first:]) for sample in samples]
    losses = [alone(model, sample).loss.item() for sample in samples]
    return sum(n * loss for n, loss in zip(targets, losses, strict=True)) / sum(targets)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "task", "collate"),
    [
        ("llama", "CausalLM", padding("left", "right")),
        ("llama", "CausalLM", padding("right", "left")),
        ("llama", "CausalLM", padding("left", "left")),
        ("llama", "CausalLM", padding("right", "right", filler=0)),
        ("llama", "TokenClassification", padding("left", "right")),
        ("t5", "Seq2SeqLM", padding("right", "right", filler=0)),
    ],
)
def test_padding_that_changes_only_the_loss_is_refused(kind, task, collate, dtype, tmp_path):
    model = tiny(kind, task, num_labels=30, **T5 if kind == "t5" else {}).to(dtype)
    samples = samples_with(list)
    with pytest.raises(CollateError, match=r"loss for it differs.\nFix: pad .* on the right"):
        make_trainer(model, collate, tmp_path, 48).evaluate(samples)
    if dtype == torch.float32:
        loss = make_trainer(model, PAD_BOTH, tmp_path, 48).evaluate(samples)["eval_loss"]
        assert loss == pytest.approx(mean_loss_alone(model, samples, int(task == "CausalLM")))


def test_a_shortest_sample_with_no_target_does_not_hide_that(tmp_path):
    samples = [{"input_ids": [1], "labels": [1]}, *samples_with(list)]
    with pytest.raises(CollateError, match="loss for it differs"):
        make_trainer(tiny("llama"), padding("left", "right"), tmp_path).evaluate(samples)


def test_padding_on_the_left_is_exact_where_the_first_token_is_no_target(tmp_path):
    model, samples = tiny("llama"), samples_with(lambda row: [-100, *row[1:]])
    loss = make_trainer(model, padding("left", "left"), tmp_path).evaluate(samples)["eval_loss"]
    assert loss == pytest.approx(mean_loss_alone(model, samples))


def test_a_models_own_loss_over_the_padding_is_refused(tmp_path):
    class Model(nn.Embedding):
        def forward(self, input_ids, attention_mask, labels=None):
            logits = super().forward(input_ids)
            return {"logits": logits, "loss": logits.square().mean()}

    with pytest.raises(CollateError, match="A loss of your own must leave the padding out"):
        make_trainer(Model(30, 2, padding_idx=0), PAD_IDS, tmp_path).evaluate(SAMPLES)


def test_answer_spans_keep_transformers_loss_which_a_fixed_width_makes_comparable(tmp_path):
    model = tiny("bert", "QuestionAnswering")
    samples = [s | {"start_positions": 0, "end_positions": 1} for s in samples_with(None)]
    fixed = Collate({"input_ids": Pad(size=12)}, plain=True, masks=MASKS)

    def losses(collate):
        trainers = [make_trainer(model, collate, tmp_path, budget) for budget in (12, 200)]
        return [trainer.evaluate(samples)["eval_loss"] for trainer in trainers]

    small, large = losses(PAD_IDS)
    assert small < large
    assert losses(fixed) == pytest.approx([model(**fixed(samples)).loss.item()] * 2)


def test_every_choice_counts_against_the_budget(tmp_path):
    samples = [{"input_ids": [s["input_ids"]] * 4, "labels": 1} for s in SAMPLES]
    collate = Collate({"input_ids": Pad(dims=1)})

    def with_mask(samples):
        ids, labels = collate(samples).values()
        mask = ids.broadcast_mask.expand_as(ids.data).contiguous()
        return {"input_ids": ids.data, "attention_mask": mask, "labels": labels}

    model = tiny("bert", "MultipleChoice")
    trainer = make_trainer(model, with_mask, tmp_path, 64, train_dataset=samples)
    assert 48 <= max(batch["input_ids"].numel() for batch in trainer.get_train_dataloader()) <= 64
    expected = torch.cat([alone(model, sample).logits for sample in samples])
    torch.testing.assert_close(trainer.predict(samples).predictions, expected.numpy())


@pytest.mark.parametrize("holds_a_plan", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_resuming_with_other_batches_is_refused(holds_a_plan, tmp_path):
    def train(checkpoint=None, budget=16, samples=SAMPLES, **settings):
        settings |= {"num_train_epochs": 1, "save_strategy": "steps", "save_steps": 2}
        trainer = classifier(tmp_path, budget=budget, settings=settings, train_dataset=samples)
        trainer.train(checkpoint and str(checkpoint))
        return trainer.model.state_dict()

    weights, checkpoint = train(), tmp_path / "checkpoint-2"
    changes = {
        "budget was 16, and now is 48": {"budget": 48},
        "number of samples was 13": {"samples": SAMPLES[:7]},
        "gradient_accumulation_steps was 1": {"gradient_accumulation_steps": 2},
    }
    if holds_a_plan:
        changes |= {"seed was 42": {"seed": 1}, "checksum": {"samples": SAMPLES[::-1]}}
    else:
        state = json.loads((checkpoint / "trainer_state.json").read_text())
        del state["stateful_callbacks"]["TokenBudget"]
        (checkpoint / "trainer_state.json").write_text(json.dumps(state))
    for evidence, change in changes.items():
        with pytest.raises(CollateError, match=evidence if holds_a_plan else "step 2 was at epoch"):
            train(checkpoint, **change)
    torch.testing.assert_close(train(checkpoint), weights)
    train(checkpoint, budget=24, ignore_data_skip=True)


@pytest.mark.parametrize("as_hub_data_set", [False, True])
def test_a_completion_mask_that_trainer_would_drop_is_refused(as_hub_data_set, tmp_path):
    def evaluate(samples):
        if as_hub_data_set:
            samples = pytest.importorskip("datasets").Dataset.from_list(samples)
        return make_trainer(model, PAD_BOTH, tmp_path).evaluate(samples)["eval_loss"]

    model, right = tiny("gpt2"), samples_with(hide_prompt)
    masked = [s | {"completion_mask": [int(x != -100) for x in s["labels"]]} for s in right]
    with pytest.raises(CollateError, match=r"drop the completion_mask.*\nFix: give each sample"):
        evaluate([sample | {"labels": sample["input_ids"]} for sample in masked])
    assert evaluate(masked) == pytest.approx(mean_loss_alone(model, right))


def test_a_collator_that_hides_tokens_at_random_is_no_leak(tmp_path):
    def collate(samples):
        batch = PAD_IDS(samples)
        ids = batch["input_ids"]
        return batch | {"input_ids": ids.where(torch.rand(ids.shape) < 0.2, 1), "labels": ids}

    trainer = make_trainer(tiny("bert", "MaskedLM", initializer_range=0.5), collate, tmp_path)
    assert all(trainer.evaluate(samples_with(None))["eval_loss"] > 0 for _ in range(5))


@pytest.mark.parametrize("as_hub_data_set", [False, True])
@pytest.mark.parametrize("budgeted", [False, True])
def test_a_completion_mask_reaches_the_collator(budgeted, as_hub_data_set, tmp_path):
    model = tiny("gpt2")
    data = [{"input_ids": [3, 4, 5, 6], "completion_mask": [0, 0, 1, 1], "text": "a"}]
    if as_hub_data_set:
        data = pytest.importorskip("datasets").Dataset.from_list(data)
    trainer = make_trainer(model, PackedCollator(model), tmp_path, train_dataset=data)
    if not budgeted:
        trainer = transformers.Trainer(model, trainer.args, trainer.data_collator, data)
    for loader in (trainer.get_train_dataloader(), trainer.get_eval_dataloader(data)):
        assert next(iter(loader))["labels"].tolist() == [[-100, -100, 5, 6]]

    def collate(samples):
        return {"fields": torch.tensor([len(samples[0])])}

    loader = transformers.Trainer(model, trainer.args, collate, data).get_train_dataloader()
    assert next(iter(loader))["fields"] == 1  # others are served as ever


def test_a_packed_row_on_several_gpus_names_torchrun(tmp_path):
    model = tiny("gpt2")
    data = samples_with(None)
    trainer = make_trainer(model, PackedCollator(model), tmp_path, train_dataset=data)
    trainer.args._n_gpu = 2
    with pytest.raises(CollateError, match="Fix: start the script with torchrun"):
        transformers.Trainer.get_train_dataloader(trainer)
    with pytest.raises(CollateError, match="Fix: start the script with torchrun"):
        PackedCollator(nn.DataParallel(model))

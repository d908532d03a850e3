import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from collatekit import Collate, CollateError, Pad
from collatekit.hf import PackedCollator, TokenBudget
from tests.ranks.helpers import torchrun

from .checks import CHECKS
from .helpers import MASKS, PAD_IDS, alone, make_trainer, samples_with, tiny, transformers

pytestmark = pytest.mark.filterwarnings("ignore")
SAMPLES = samples_with(lambda row: row[0] % 2)


def classifier(folder, **options):
    return make_trainer(tiny("bert", "SequenceClassification"), PAD_IDS, folder, **options)


@pytest.mark.parametrize("check", CHECKS)
def test_in_one_process(check, tmp_path):
    check(tmp_path)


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


@pytest.mark.parametrize("own_loss", [False, True])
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


@pytest.mark.parametrize("size", [None, 12])
@pytest.mark.parametrize("action", ["train", "evaluate"])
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

    trainer.data_collator = lambda samples: {"fields": torch.tensor([len(samples[0])])}
    assert next(iter(trainer.get_train_dataloader()))["fields"] == 1  # others are served as ever


def test_a_packed_row_on_several_gpus_names_torchrun(tmp_path):
    model = tiny("gpt2")
    data = samples_with(None)
    trainer = make_trainer(model, PackedCollator(model), tmp_path, train_dataset=data)
    trainer.args._n_gpu = 2
    with pytest.raises(CollateError, match="Fix: start the script with torchrun"):
        transformers.Trainer.get_train_dataloader(trainer)
    with pytest.raises(CollateError, match="Fix: start the script with torchrun"):
        PackedCollator(nn.DataParallel(model))

from types import SimpleNamespace

import pytest

from collatekit import CollateError
from collatekit.hf import TokenBudget
from tests.ranks.helpers import torchrun

from .checks import CHECKS
from .helpers import PAD_IDS, make_trainer, samples_with, tiny, transformers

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
        trainer._loader(usual, [])

"""TRL's SFTTrainer under a token budget. torchrun runs this file too, in two processes."""

import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from collatekit import CollateError
from collatekit.hf import PackedCollator, TokenBudget
from tests.ranks.helpers import torchrun

from .helpers import (
    LENGTHS,
    PAD_BOTH,
    QUIET,
    import_trl,
    make_trainer,
    pretrained,
    samples_with,
    tiny,
    transformers,
)

vision_language = pytest.importorskip("recipes.vision_language")

pytestmark = pytest.mark.filterwarnings("ignore")
PAIRS = [{"prompt": "4 5 6", "completion": f" {n + 2}" * n} for n in LENGTHS]


def numbers_tokenizer():
    """The word "7" has the id 7."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(
        models.WordLevel({"<pad>": 0, "<end>": 1} | {str(i): i for i in range(2, 30)})
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )


def sft(model, collate, folder, rows=PAIRS, budget=40, tokenizer=None, lora=None, **settings):
    trl = import_trl()
    data = pytest.importorskip("datasets").Dataset.from_list(rows)
    cls = type("Budgeted", (TokenBudget, trl.SFTTrainer), {"budget": budget})
    arguments = trl.SFTConfig(folder, bf16=False, **QUIET | settings)
    tokenizer = tokenizer or numbers_tokenizer()
    return cls(model, arguments, collate, data, data, tokenizer, peft_config=lora)


def mean_loss_alone(model, tokenizer, rows=PAIRS, learns_prompts=False):
    total = targets = 0
    for row in rows:
        prompt = tokenizer.encode(row["prompt"])
        answer = [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id]
        labels = (prompt if learns_prompts else [-100] * len(prompt)) + answer
        count = sum(label != -100 for label in labels[1:])
        output = model(torch.tensor([prompt + answer]), labels=torch.tensor([labels]))
        total, targets = total + count * output.loss, targets + count
    return total / targets


def check_loss_and_gradient(folder, way, lora=None):
    """An epoch's steps, too small to change each other, add up to the gradient of the mean."""
    model = tiny("llama", initializer_range=0.3).double()
    collate = {"packed": PackedCollator(model), "padded": PAD_BOTH, "TRL's own": None}[way]
    settings = {"optim": "sgd", "learning_rate": 1e-7, "lr_scheduler_type": "constant"}
    trainer = sft(
        model, collate, folder, lora=lora, max_grad_norm=0, num_train_epochs=1, **settings
    )
    trainer.model.double()
    weight = next(weight for weight in trainer.model.parameters() if weight.requires_grad)
    loss = mean_loss_alone(trainer.model, trainer.processing_class)
    [expected] = torch.autograd.grad(loss, weight)
    assert expected.abs().max() > 1e-3
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)

    before, steps = weight.detach().clone(), len(trainer.get_train_dataloader())
    trainer.train()
    assert_close((before - weight) / (1e-7 * steps), expected, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    "way", ["packed", "padded", pytest.param("TRL's own", marks=pytest.mark.slow)]
)
def test_the_loss_and_the_gradient_are_those_of_the_samples_alone(way, tmp_path):
    check_loss_and_gradient(tmp_path, way)


def test_so_are_those_of_a_lora_that_trl_adds(tmp_path):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False
    )
    check_loss_and_gradient(tmp_path, "packed", lora)


@pytest.mark.slow
def test_so_are_those_of_two_processes(tmp_path):
    import_trl()
    assert torchrun("tests.collatekit.hf.test_trl", tmp_path).count("passed in 2 processes") == 2


@pytest.mark.slow
def test_a_pretrained_model_with_lora_starts_from_its_loss_alone_and_learns(tmp_path):
    peft = pytest.importorskip("peft")
    model, tokenizer = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["v_proj"])
    options = {"rows": PAIRS[:3], "budget": 64, "tokenizer": tokenizer, "lora": lora}
    trainer = sft(
        model, PackedCollator(model), tmp_path, max_steps=2, learning_rate=1e-3, **options
    )
    # TRL's fused loss differs from the model's own by 3e-5, even for a sample alone.
    before = mean_loss_alone(trainer.model.eval(), tokenizer, PAIRS[:3]).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(before, rel=1e-4)
    trainer.train()
    after = mean_loss_alone(trainer.model.eval(), tokenizer, PAIRS[:3]).item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(after, rel=1e-4)
    assert after < before


@pytest.mark.parametrize("is_packed", [True, False])
def test_the_prompts_are_learnt_if_trl_is_asked_to(is_packed, tmp_path):
    model = tiny("llama", initializer_range=0.3)
    collate = PackedCollator(model) if is_packed else PAD_BOTH
    trainer = sft(model, collate, tmp_path, completion_only_loss=False)
    expected = mean_loss_alone(model, trainer.processing_class, learns_prompts=True)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("method", ["PromptTuningConfig", "PrefixTuningConfig"])
def test_the_loss_with_learnt_prompts_is_that_of_the_samples_alone(method, tmp_path):
    peft = pytest.importorskip("peft")
    config = getattr(peft, method)(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(tiny("llama", initializer_range=0.3), config).eval()
    samples, losses = samples_with(list), []
    for sample in samples:
        ids = torch.tensor([sample["input_ids"]])
        logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, :-1]
        count = min(len(logits), ids.shape[1])  # a virtual token may predict the first one
        losses.append(cross_entropy(logits[-count:], ids[0, -count:], reduction="none"))
    loss = make_trainer(model, PAD_BOTH, tmp_path).evaluate(samples)["eval_loss"]
    assert loss == pytest.approx(torch.cat(losses).mean().item(), rel=1e-5)


def test_images_that_trl_would_drop_are_refused_and_the_advice_works(tmp_path):
    model, samples = vision_language.Model().qwen, vision_language.make_samples()
    rows = [{name: field.tolist() for name, field in sample.items()} for sample in samples]
    arguments = model, vision_language.kit_collate, tmp_path, rows, 64
    with pytest.raises(CollateError, match=r"drop the field 'pixel_values'.*\nFix: set remove_un"):
        sft(*arguments).evaluate()

    losses = [model(**vision_language.plain_collate([sample])).loss.item() for sample in samples]
    targets = [int((sample["labels"][1:] != -100).sum()) for sample in samples]
    loss = sft(*arguments, remove_unused_columns=False).evaluate()["eval_loss"]
    assert loss == pytest.approx(np.average(losses, weights=targets), rel=1e-6)


if __name__ == "__main__":
    for way in ("packed", "padded"):
        check_loss_and_gradient(sys.argv[1], way)
    print(f"passed in {torch.distributed.get_world_size()} processes")

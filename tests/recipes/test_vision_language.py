import pytest
import torch
from torch.testing import assert_close

from collatekit import Collate, CollateError, Maybe, Pack, Pad, predict
from collatekit.hf import PackedCollator
from tests.collatekit.hf.helpers import MASKS, make_trainer, pretrained, tiny, transformers

recipe = pytest.importorskip("recipes.vision_language")

pytestmark = pytest.mark.filterwarnings("ignore")


def as_the_processor_gives_it(sample):
    """One sample, with no collate function: only the text has a batch dim."""
    images = "pixel_values", "image_grid_thw"
    return {name: field if name in images else field[None] for name, field in sample.items()}


def mean_loss(outputs, samples):
    targets = [(sample["labels"][1:] != -100).sum() for sample in samples]
    return sum(n * output.loss for n, output in zip(targets, outputs, strict=True)) / sum(targets)


def assert_each_sample_gets_what_it_gets_alone(samples, collate):
    model, batch = recipe.Model().double(), collate(samples)
    logits, losses = model.qwen(**batch).logits, model(batch)

    def gradients(loss):
        weights = list(model.parameters())
        return torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True)

    for row, sample in enumerate(samples):
        alone = model.qwen(**as_the_processor_gives_it(sample))
        loss = alone.loss * (sample["labels"][1:] != -100).sum()
        # transformers takes its norms and its loss in float32, whatever the model's dtype.
        assert_close(logits[row, : len(sample["input_ids"])], alone.logits[0], atol=1e-6, rtol=0)
        assert_close(losses[row].float(), loss)
        assert_close(gradients(losses[row]), gradients(loss), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("collate", [recipe.plain_collate, recipe.kit_collate])
def test_logits_loss_and_gradients_are_the_same_alone_and_in_a_batch(collate):
    samples = recipe.make_samples()
    assert [len(sample.get("image_grid_thw", ())) for sample in samples] == [1, 0, 3, 2]
    assert_each_sample_gets_what_it_gets_alone(samples, collate)


@pytest.mark.parametrize("collate", [recipe.plain_collate, recipe.kit_collate])
def test_a_batch_may_have_no_image_at_all(collate):
    samples = [recipe.make_sample([], words) for words in (2, 6)]
    assert_each_sample_gets_what_it_gets_alone(samples, collate)


def test_images_joined_in_another_order_raise_no_error_and_give_other_logits():
    def collate(samples):
        backwards = recipe.plain_collate(samples[::-1])
        return recipe.plain_collate(samples) | {"pixel_values": backwards["pixel_values"]}

    with pytest.raises(AssertionError, match="not close"):
        assert_each_sample_gets_what_it_gets_alone(recipe.make_samples(), collate)


def test_predict_and_a_trainer_give_what_the_samples_give_alone(tmp_path):
    model = recipe.Model().qwen.eval()
    samples = [*recipe.make_samples(), *(recipe.make_sample([], 4) for _ in range(4))]
    alone = [model(**as_the_processor_gives_it(sample)) for sample in samples]
    results = predict(model, samples, recipe.kit_collate, forward=lambda m, x: m(**x).logits)
    assert_close(results, [output.logits[0] for output in alone])

    output = make_trainer(model, recipe.kit_collate, tmp_path, 40).predict(samples)
    assert output.metrics["test_loss"] == pytest.approx(mean_loss(alone, samples).item())
    for row, own in zip(output.predictions, results, strict=True):
        assert_close(row[: len(own)], own.numpy())


@pytest.mark.parametrize("chosen", [[0, 1], [0, 3]])  # the shorter has no image, and then one
def test_labels_that_are_padded_with_a_word_are_refused(chosen, tmp_path):
    samples = [recipe.make_samples()[index] for index in chosen]
    collate = Collate(recipe.kit_collate.rules | {"labels": Pad(0)}, plain=True, masks=MASKS)
    with pytest.raises(CollateError, match="loss for it differs"):
        make_trainer(recipe.Model().qwen, collate, tmp_path, 64).evaluate(samples)


def test_images_are_not_packed_into_a_row():
    with pytest.raises(CollateError, match="can't pack for this Qwen2VL"):
        PackedCollator(recipe.Model().qwen)

    text = tiny("llama").config.to_dict()
    vision = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.Idefics3Config(text_config=text, vision_config=vision, pad_token_id=0)
    collate = PackedCollator(transformers.Idefics3ForConditionalGeneration(config))
    images = {
        "pixel_values": torch.ones(1, 1, 3, 4, 4),
        "pixel_attention_mask": torch.ones(1, 1, 4, 4),
    }
    with pytest.raises(CollateError, match=r'"pixel_values": sample 0 .*\nFix: .*pad instead'):
        collate([{"input_ids": [3, 4], **images}])


@pytest.mark.slow
@torch.no_grad()
def test_pretrained_smolvlm_gives_each_sample_its_own_logits():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    model, _ = pretrained(name, "ImageTextToText")
    small = {"max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
    processor = transformers.AutoProcessor.from_pretrained(name, do_image_splitting=False, **small)
    inputs = []
    for sizes in ([(60, 110)], [], [(56, 56), (140, 50)]):
        images = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in sizes]
        text = "<image>" * len(images) + "What is this?"
        inputs.append(processor(text=text, images=images or None, return_tensors="pt"))
        del inputs[-1]["attention_mask"]

    joined = Maybe(Pack(dim=1))
    rules = {"input_ids": Pad(), "pixel_values": joined, "pixel_attention_mask": joined}
    samples = [{**x, "input_ids": x["input_ids"][0]} for x in inputs]
    logits = model(**Collate(rules, plain=True, masks=MASKS)(samples)).logits
    for row, x in zip(logits, inputs, strict=True):
        own = model(**x).logits[0]
        assert_close(row[: len(own)], own, atol=1e-3, rtol=0)

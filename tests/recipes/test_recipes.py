import functools
import importlib
import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from collatekit import check_invariance
from collatekit.hf import PackedCollator
from recipes import causal_lm, detection, graphs, how_collate_works, vqa
from tests.helpers import TOLERANCE

NAMES = ["vqa", "detection", "segmentation", "ctc", "causal_lm", "graphs", "documents"]
NAMES += ["vision_language"]


@pytest.fixture(params=NAMES)
def recipe(request):
    if request.param == "vision_language":
        pytest.importorskip("transformers")
    return importlib.import_module(f"recipes.{request.param}")


def doubled(batch):
    return tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, batch)


def test_the_recipe_prints_a_loss_that_depends_on_its_data(recipe, capsys):
    losses = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        recipe.main()
        losses.append(float(re.search(r"loss:? ([\d.]+|nan|inf)", capsys.readouterr().out)[1]))
    assert all(0 < loss < math.inf for loss in losses)
    assert losses[0] != losses[1]


def test_a_step_down_the_gradient_lowers_the_recipes_loss(recipe):
    model, batch = recipe.Model().double(), doubled(recipe.kit_collate(recipe.make_samples()))

    def loss():
        torch.manual_seed(0)  # the detector samples its proposals
        return sum(leaf.sum() for leaf in tree_leaves(model(batch)))

    (before := loss()).backward()
    torch.optim.SGD(model.parameters(), 1e-5).step()
    assert loss() < before


def test_collatekit_gives_what_the_plain_collate_gives(recipe):
    samples = recipe.make_samples()
    for batch in (samples, *([sample] for sample in samples)):
        kit, plain = (tree_leaves(f(batch)) for f in (recipe.kit_collate, recipe.plain_collate))
        torch.testing.assert_close(kit, plain, rtol=0, atol=0)


def test_each_samples_result_is_what_it_gives_alone(recipe):
    model, samples = recipe.Model().double().eval(), recipe.make_samples()
    together = model(doubled(recipe.kit_collate(samples)))
    alone = [model(doubled(recipe.plain_collate([sample])))[0] for sample in samples]
    torch.testing.assert_close(list(together), alone, **TOLERANCE)
    assert any(leaf.numel() and leaf.any() for leaf in tree_leaves(alone))
    if recipe is not detection:
        report = check_invariance(model, samples, recipe.kit_collate)
        assert report.ok, report


@pytest.mark.parametrize("recipe", [graphs, vqa])
def test_pooling_with_collatekit_gives_what_pooling_by_hand_gives(recipe):
    plain, kit, samples = recipe.Model(), recipe.KitModel(), recipe.make_samples()
    kit.load_state_dict(plain.state_dict())
    torch.testing.assert_close(kit(recipe.COLLATE(samples)), plain(recipe.plain_collate(samples)))


@pytest.mark.parametrize("chosen", [slice(None), slice(1, 2)])  # the second has no boxes
def test_the_detector_trains_on_images_with_boxes_and_without(chosen):
    model = detection.Model()
    sum(model(detection.kit_collate(detection.make_samples()[chosen])).values()).backward()
    assert model.detector.backbone[0].weight.grad.isfinite().all()


def test_the_vqa_loss_weights_each_answers_summed_tokens():
    model, sample = vqa.Model(), vqa.make_samples()[0]
    image, _, question, answers = sample
    state, expected = (model.see(image.flatten()) + model.embed(question).mean(0)).tanh(), 0
    for answer in answers:
        previous = torch.tensor([vqa.START, *answer["tokens"][:-1]])
        logits = model.output(model.decoder(model.embed(previous), state[None])[0])
        expected += answer["weight"] * F.cross_entropy(logits, answer["tokens"], reduction="sum")
    torch.testing.assert_close(model(vqa.kit_collate([sample]))[0], expected)


def test_packing_and_generating_equal_each_document_alone():
    model, samples = causal_lm.Model().double(), causal_lm.make_samples()
    alone = sum(model(causal_lm.plain_collate([sample])) for sample in samples)
    torch.testing.assert_close(
        model(doubled(causal_lm.packed_collate(samples))), alone, **TOLERANCE
    )
    assert model.generate(samples, 5) == [model.generate([sample], 5)[0] for sample in samples]
    assert causal_lm.kit_collate(samples)["labels"][:, -1].tolist() == [causal_lm.END] * 3


@pytest.mark.parametrize("name", ["plain_collate", "kit_collate", "packed_collate"])
def test_given_labels_are_kept(name):
    collate = getattr(causal_lm, name)
    samples = [{"input_ids": [3, 4, 5, 6], "labels": [-100, -100, -100, 6]}, {"input_ids": [7, 8]}]
    labels = collate(samples)["labels"]
    assert labels[labels != -100].tolist() == [6, 8]
    with pytest.raises(ValueError, match="one label per id"):
        collate([{"input_ids": [3, 4], "labels": [4]}])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_batches_go_straight_into_a_real_transformers_model_and_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    except OSError as error:
        pytest.skip(f"the model hub can't be reached: {error}")
    end = model.config.eos_token_id
    rows = [[464, 3290, 3332, 319, 262, end], [15496, end], [40, 588, 8887, end]]
    samples = [{"input_ids": row} for row in rows]
    collate, packed = functools.partial(causal_lm.kit_collate, pad_id=end), PackedCollator(model)

    with torch.no_grad():
        alone = [
            model(ids := torch.tensor([row]), labels=ids).loss * (len(row) - 1) for row in rows
        ]
        expected = sum(alone) / sum(len(row) - 1 for row in rows)
        for batch in (collate(samples), packed(samples)):
            torch.testing.assert_close(model(**batch).loss, expected, atol=1e-4, rtol=0)

    def generate(prompts):
        batch = collate([{"input_ids": prompt[:-1]} for prompt in prompts])
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        return model.generate(**inputs, max_new_tokens=3, pad_token_id=end)[:, -3:].tolist()

    assert generate(rows) == [generate([row])[0] for row in rows]

    with pytest.raises(ValueError, match="input_ids"):  # its mask is wrong for some stock models
        model(**causal_lm.packed_collate(samples))

    pytest.importorskip("accelerate")
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=1, report_to="none", use_cpu=True, save_strategy="no"
    )
    trainer = transformers.Trainer(model, settings, data_collator=collate, train_dataset=samples)
    assert trainer.evaluate(samples)["eval_loss"] == pytest.approx(expected.item(), abs=1e-4)
    assert 0 < trainer.train().training_loss < 20


def test_how_collate_works_shows_the_loaders_calls_and_three_equal_paddings(capsys):
    how_collate_works.main()
    output = capsys.readouterr().out
    assert "collate_fn gets a list: [(tensor([5, 6, 7]), 0), (tensor([8]), 1)]" in output
    assert "num_workers=2: ['worker 0', 'worker 1']" in output
    assert output.count("[[[5, 6, 7], [8, 0, 0], [9, 4, 0]], [3, 1, 2], [0, 1, 0]]") == 3

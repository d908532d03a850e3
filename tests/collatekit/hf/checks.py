"""What TokenBudget promises. The tests call these in one process, and torchrun runs them in two."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from collatekit.hf import PackedCollator

from .helpers import (
    NO_DROPOUT,
    PAD_BOTH,
    PAD_IDS,
    T5,
    alone,
    hide_prompt,
    make_trainer,
    samples_with,
    tiny,
)


def classifies_in_order(folder):
    model, seen = tiny("bert", "SequenceClassification", initializer_range=0.5), []
    samples = samples_with(lambda row: row[0] % 2)
    settings = {"include_for_metrics": ["inputs", "loss"]}
    options = {"settings": settings, "compute_metrics": lambda p: seen.append(p) or {}}
    trainer = make_trainer(model, PAD_IDS, folder, **options)
    for few in (samples, samples[:9], samples[:1]):  # an odd and an even number of batches
        own, output = [alone(model, sample) for sample in few], trainer.predict(few)
        loss = np.mean([x.loss for x in own])
        assert_close(output.predictions, torch.cat([x.logits for x in own]).numpy())
        assert output.label_ids.tolist() == [sample["labels"] for sample in few]
        assert trainer.evaluate(few)["eval_loss"] == pytest.approx(loss, rel=1e-5)
        assert np.array_equal(seen[-1].predictions, output.predictions)
        assert seen[-1].inputs[:, 0].tolist() == [sample["input_ids"][0] for sample in few]
        assert seen[-1].losses.mean() == pytest.approx(loss, rel=1e-5)


def scores_tokens_in_order_padded_and_packed(folder):
    model, samples = tiny("gpt2", initializer_range=0.5), samples_with(hide_prompt)
    own = [alone(model, sample) for sample in samples]
    targets = [sum(label != -100 for label in sample["labels"][1:]) for sample in samples]
    loss = np.average([x.loss for x in own], weights=targets)
    for collate in (PAD_BOTH, PackedCollator(model)):
        output = make_trainer(model, collate, folder).predict(samples)
        assert output.metrics["test_loss"] == pytest.approx(loss, rel=1e-5)
        for logits, labels, x, sample in zip(*output[:2], own, samples, strict=True):
            length = len(sample["labels"])
            assert_close(logits[:length], x.logits[0].numpy(), atol=1e-4, rtol=0)
            assert labels[1:length].tolist() == sample["labels"][1:]


def generates_in_order(folder):
    model = tiny("t5", "Seq2SeqLM", initializer_factor=3.0, **T5)
    samples = samples_with(lambda row: row[:3])[:7]
    settings = {"predict_with_generate": True, "generation_max_length": 4}
    output = make_trainer(model, PAD_BOTH, folder, base="Seq2Seq", settings=settings).predict(
        samples
    )
    own = [model.generate(torch.tensor([s["input_ids"]]), max_length=4)[0] for s in samples]
    assert len({tuple(x.tolist()) for x in own}) > 2
    for row, x in zip(output.predictions, own, strict=True):
        assert row[: len(x)].tolist() == x.tolist()


def trains_on_each_sample_once_and_resumes_in_mid_epoch(folder):
    samples = samples_with(hide_prompt)

    def train(packed, resume=None):
        model, seen = tiny("llama"), []
        settings = {"num_train_epochs": 2, "save_strategy": "steps", "learning_rate": 1e-2}
        collate = PackedCollator(model) if packed else PAD_BOTH
        trainer = make_trainer(model, collate, folder, 16, settings=settings, train_dataset=samples)
        steps = len(trainer.get_train_dataloader())
        trainer.args.save_steps = steps + 1
        model.model.embed_tokens.register_forward_pre_hook(
            lambda layer, x: seen.append(x[0]) if layer.training else None
        )
        trainer.train(resume and str(Path(folder, f"checkpoint-{steps + 1}")))
        trainer.accelerator.wait_for_everyone()
        return model.state_dict(), seen, steps, trainer.accelerator

    for packed in (False, True):
        weights, seen, steps, accelerator = train(packed)
        assert max(batch.numel() for batch in seen) <= 16
        epochs = [[batch[batch > 0].tolist() for batch in seen[i : i + steps]] for i in (0, steps)]
        assert epochs[0] != epochs[1]
        for epoch in epochs:
            tokens = [token for batch in epoch for token in batch]
            everyones = accelerator.gather_for_metrics(tokens, use_gather_object=True)
            assert sorted(everyones) == sorted(token for s in samples for token in s["input_ids"])
        resumed, rest, _, _ = train(packed, resume=True)
        assert rest
        assert_close((resumed, rest), (weights, seen[steps + 1 :]))


def weighs_every_target_equally(folder):
    """An epoch's steps, too small to change each other, add up to the gradient of the mean."""
    cases = [
        ("bert", "SequenceClassification", lambda row: int(len(row) > 6), False),
        ("gpt2", "CausalLM", hide_prompt, False),
        ("gpt2", "CausalLM", hide_prompt, True),
    ]
    for (kind, task, labels, packed), accumulation in zip(cases, (1, 2, 1), strict=True):
        model, samples = tiny(kind, task, **NO_DROPOUT).double(), samples_with(labels)
        batches = [{key: torch.tensor([x]) for key, x in sample.items()} for sample in samples]
        targets = [(b["labels"][:, 1:] != -100).sum() if kind == "gpt2" else 1 for b in batches]
        loss = sum(n * model(**b).loss for n, b in zip(targets, batches, strict=True))
        weight = model.get_input_embeddings().weight
        [expected] = torch.autograd.grad(loss / sum(targets), weight)

        collate = PackedCollator(model) if packed else PAD_BOTH if kind == "gpt2" else PAD_IDS
        settings = {"optim": "sgd", "learning_rate": 1e-7, "lr_scheduler_type": "constant"}
        settings |= {"max_grad_norm": 0, "num_train_epochs": 1}
        settings["gradient_accumulation_steps"] = accumulation
        trainer = make_trainer(model, collate, folder, settings=settings, train_dataset=samples)
        before, steps = weight.detach().clone(), len(trainer.get_train_dataloader()) / accumulation
        trainer.evaluate(samples[:2])  # which must not keep the processes from sharing gradients
        trainer.train()
        assert_close((before - weight) / (1e-7 * steps), expected, atol=1e-5, rtol=1e-3)


CHECKS = [
    weighs_every_target_equally,
    classifies_in_order,
    scores_tokens_in_order_padded_and_packed,
    generates_in_order,
    trains_on_each_sample_once_and_resumes_in_mid_epoch,
]

if __name__ == "__main__":
    for check in CHECKS:
        check(sys.argv[1])
    print(f"passed in {torch.distributed.get_world_size()} processes")

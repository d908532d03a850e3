from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.collatekit.hf.helpers import NO_DROPOUT, alone, tiny

finetune = pytest.importorskip("recipes.finetune")

BY_WORD = SimpleNamespace(
    encode=lambda text, **_: [2 + len(w) for w in text.split()], eos_token_id=1
)


def test_only_the_answer_and_its_end_are_targets():
    [sample] = finetune.encode([("a bb", " ccc")], BY_WORD)
    assert sample == {"input_ids": [3, 4, 5, 1], "labels": [-100, -100, 5, 1]}


def test_all_four_ways_start_from_the_loss_of_each_sample_alone_and_lower_it(capsys):
    model = tiny("gpt2")
    train, held_out = (finetune.encode(finetune.make_pairs(n, n), BY_WORD) for n in (96, 12))
    finetune.compare(model, train, held_out)
    targets = [sum(label != -100 for label in sample["labels"]) for sample in held_out]
    expected = np.average([alone(model, sample).loss for sample in held_out], weights=targets)
    rows = [line.split()[-5:] for line in capsys.readouterr().out.splitlines()[1:]]
    assert [float(row[0]) for row in rows] == pytest.approx([expected] * 4, abs=1e-4)
    assert all(float(row[4]) < expected - 0.005 for row in rows)
    padding = [int(row[2].removesuffix("%")) for row in rows]
    assert min(padding[:2]) > padding[2] > padding[3] == 0


def test_every_answer_token_weighs_the_same_however_full_its_batch(monkeypatch):
    model = tiny("gpt2", **NO_DROPOUT)
    samples, weight = finetune.encode(finetune.make_pairs(40, 0), BY_WORD), model.lm_head.weight
    loaders, steps = finetune.make_loaders(samples, model), []
    loss = model(**loaders["padded"].collate_fn(samples)).loss
    [expected] = torch.autograd.grad(loss, weight)

    monkeypatch.setattr(torch.optim.AdamW, "step", lambda _: steps.append(weight.grad.clone()))
    finetune.train_epoch(model, list(loaders["token budget"]))
    torch.testing.assert_close(torch.stack(steps).mean(0), expected)

"""Pretrained weights have gains that small random ones lack, so padding that can grow does."""

import pytest
import torch

from collatekit import Pad, masked

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")

SENTENCES = ["The signs at the crossing were hard to read in the rain.", "It rained."]
T5, LLAMA = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(auto, name):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = auto.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the model hub can't be reached: {error}")
    return model.eval(), [torch.tensor(tokenizer(text).input_ids) for text in SENTENCES]


def assert_near(actual, expected):
    assert (actual - expected).norm() <= 1e-4 * expected.norm()


def gradient(model, logits):
    loss = sum(row.logsumexp(-1).sum() for row in logits)
    return torch.cat([g.flatten() for g in torch.autograd.grad(loss, [*model.parameters()])])


def assert_exact(model, together, alone):
    for row, expected in zip(together.unbind(), alone, strict=True):
        assert_near(row, expected)
    assert_near(gradient(model, together.unbind()), gradient(model, alone))


def test_t5_is_exact_in_outputs_and_gradients():
    model, sources = load(transformers.AutoModelForSeq2SeqLM, T5)
    targets = [sources[1], sources[0][:7]]
    alone = [
        model(source[None], decoder_input_ids=target[None]).logits[0]
        for source, target in zip(sources, targets, strict=True)
    ]
    together = masked(model)(Pad()(sources), decoder_input_ids=Pad()(targets)).logits
    assert_exact(model, together, alone)


def test_a_llama_is_exact_in_outputs_and_gradients():
    model, texts = load(transformers.AutoModelForCausalLM, LLAMA)
    alone = [model(ids[None]).logits[0] for ids in texts]
    assert_exact(model, masked(model)(Pad()(texts)).logits, alone)

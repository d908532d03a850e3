"""Dispatch looks for another way only after a refusal, so a bug stays as loud as it is."""

import pytest
import torch
import torch.nn.functional as F

from collatekit import UnsupportedOperation, masked
from collatekit.masking import table

from .helpers import Model, pad_time, sequences


@pytest.mark.parametrize(
    "argument", [lambda x: x.mean(1), lambda x: torch.arange(x.size(1))], ids=["pooled", "shared"]
)
def test_a_bug_in_a_rule_is_not_taken_for_a_refusal(monkeypatch, argument):
    def broken(func, input):
        raise IndexError("a bug")

    monkeypatch.setitem(table.HANDLERS, torch.sinc, broken)
    with pytest.raises(IndexError, match="a bug"):
        masked(Model(lambda self, x: torch.sinc(argument(x))))(pad_time(sequences()))


def test_a_size_that_torch_rejects_as_a_number_is_refused_with_a_fix():
    model = Model(lambda self, x: F.layer_norm(x, [4], eps=1 / x.size(1)))
    with pytest.raises(UnsupportedOperation, match=r'(?s)one number.*alone=""'):
        masked(model)(pad_time(sequences()))


def test_a_type_error_of_the_models_own_stays_one():
    with pytest.raises(TypeError, match="keepdims_"):
        masked(Model(lambda self, x: torch.ones(3).sum(0, keepdims_=True)))(pad_time(sequences()))


def test_a_refusal_of_a_tensor_that_a_hook_kept_names_what_works():
    kept, model, samples = [], torch.nn.Linear(4, 4).double(), sequences()
    model.register_forward_hook(lambda module, args, output: kept.append(output))
    loss = masked(model)(pad_time(samples)).data.sum()
    with pytest.raises(UnsupportedOperation, match="retain_grad"):
        loss.backward(inputs=kept)
    with pytest.raises(UnsupportedOperation, match="as_subclass"):
        kept[0][1, :2]
    torch.testing.assert_close(kept[0].as_subclass(torch.Tensor)[1, :2], model(samples[1]))


def test_a_model_may_not_turn_a_padded_tensor_into_a_plain_one():
    model = Model(lambda self, x: x.as_subclass(torch.Tensor).mean(1))
    with pytest.raises(UnsupportedOperation, match="as_subclass"):
        masked(model)(pad_time(sequences()))

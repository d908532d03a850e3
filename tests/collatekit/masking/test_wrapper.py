"""What the wrapper takes and gives, and how it stands in for the model."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from collatekit import Collate, Pad, Padded, UnsupportedOperation, masked

from .helpers import Model, pad_time, sequences, tokens

SAMPLES = [torch.tensor([5.0, 6]), torch.tensor([1.0, 2, 3, 4])]


def test_a_call_with_no_padded_is_refused():
    wrapped = masked(Model(lambda m, x, **rest: x.mean(1)))
    plain = Collate({"x": Pad()}, plain=True)([{"x": x} for x in SAMPLES])
    for call in (lambda: wrapped(Pad()(SAMPLES).data), lambda: wrapped(**plain)):
        with pytest.raises(UnsupportedOperation, match=r"no Padded.*\n.*call the model itself"):
            call()


@pytest.mark.parametrize("others", [(), (Pad()(SAMPLES),)])
def test_a_padded_inside_an_object_is_refused(others):
    wrapped = masked(Model(lambda m, batch, *others: batch.x.data.mean(1)))
    with pytest.raises(UnsupportedOperation, match="the Padded inside a SimpleNamespace"):
        wrapped(SimpleNamespace(x=Pad()(SAMPLES)), *others)


@pytest.mark.parametrize("alone", [(), ""])
def test_a_masked_module_may_be_part_of_a_masked_model(alone):
    model = nn.Sequential(masked(Model(lambda m, x: x.mean(1, keepdim=True))))
    assert masked(model, alone=alone)(Pad()(SAMPLES)).tolist() == [[5.5], [2.5]]


@pytest.mark.filterwarnings("error:masked")  # no quiet fall back to uncompiled
@pytest.mark.parametrize("options", [{}, {"alone": ""}, {"compile": {"disable": True}}])
def test_a_ragged_output_has_its_padding_on_the_inputs_side(options):
    model = Model(lambda m, x, y: (x.cumsum(1), y * 2, x[:, 1:]))
    targets = Pad()([torch.tensor([1.0, 1, 1]), torch.tensor([3.0])])
    sums, doubled, tails = masked(model, **options)(Pad(side="left")(SAMPLES), targets)
    assert (sums.side, sums.data.tolist()) == ("left", [[0, 0, 5, 11], [1, 3, 6, 10]])
    assert (doubled.side, doubled.data.tolist()) == ("right", [[2, 2, 2], [6, 0, 0]])
    assert (tails.side, tails.data.tolist()) == ("left", [[0, 0, 6], [2, 3, 4]])


def test_gradients_flow_through_an_output_that_is_padded_on_the_left():
    model, ids = nn.Embedding(30, 2), tokens()
    masked(model)(Pad(side="left")(ids)).data[:, -1].sum().backward()
    counts = torch.stack([x[-1] for x in ids]).bincount(minlength=30)
    torch.testing.assert_close(model.weight.grad[:, 0], counts.float())


def test_attributes_are_the_models():
    model = Model(lambda m, x: x * m.temperature, temperature=1)
    wrapped = masked(model)
    wrapped.temperature = 0
    assert model.temperature == wrapped.temperature == 0
    assert not wrapped(Pad()(SAMPLES)).data.any()
    del wrapped.temperature
    assert not hasattr(model, "temperature")
    assert not hasattr(wrapped, "temperature")


def test_a_method_of_the_model_is_not_run_unmasked():
    with pytest.raises(AttributeError, match=r"Call reset_parameters\(\) on the model itself"):
        masked(nn.Linear(2, 2)).reset_parameters()


class FromTensors(nn.Module):
    def __init__(self):
        super().__init__()
        self.wrapped = masked(Model(lambda m, x: x.mean(1)))

    def forward(self, data, sizes):
        return self.wrapped(Padded(data, sizes))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["jit.trace", "export.export"])
def test_exporting_the_wrapper_is_refused(name):
    space, _, function = name.partition(".")
    if not hasattr(getattr(torch, space), function):
        pytest.skip(f"this torch has no {name}")
    batch = pad_time(sequences())
    with pytest.raises(UnsupportedOperation, match="export the model itself"):
        getattr(getattr(torch, space), function)(FromTensors(), (batch.data, batch.sizes))

"""What the wrapper takes and gives, and how it stands in for the model."""

import copy
import inspect
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from collatekit import Collate, Pad, Padded, UnsupportedOperation, masked

from .helpers import Model, assert_same, pad_time, sequences, tokens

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


class Pooler(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 3, padding=1).double()

    def forward(self, x, mask=None):
        return self.encode(x).mean(1)

    def encode(self, x, mask=None):
        """Give a row for each step."""
        return self.conv(x.mT).mT

    def running_sums(self, x):
        return torch.stack([self.encode(x)[:, : t + 1].sum(1) for t in range(x.size(1))], 1)

    def step(self, batch):
        data, real = batch
        return self(data, real)

    def frozen(self):
        return self.requires_grad_(False)


def each_alone(method, samples):
    return [method(x[None])[0] for x in samples]


@pytest.mark.parametrize("options", [{}, {"alone": ""}, {"compile": {"disable": True}}])
def test_a_method_that_is_given_a_padded_runs_masked(options):
    model, samples = Pooler(), sequences()
    wrapped = masked(model, **options)
    assert_same(model, list(wrapped(pad_time(samples))), each_alone(model, samples))
    together = wrapped.encode(pad_time(samples))
    assert_same(model, together.unbind(), each_alone(model.encode, samples))


def test_a_method_that_is_refused_is_told_the_alone_that_works():
    model, samples = Pooler(), sequences()
    with pytest.raises(UnsupportedOperation, match=r'masked\(model, alone=""\)'):
        masked(model).running_sums(pad_time(samples))
    together = masked(model, alone="").running_sums(pad_time(samples))
    assert_same(model, together.unbind(), each_alone(model.running_sums, samples))


def test_a_method_that_is_given_a_plain_batch_runs_masked():
    model, samples = Pooler(), sequences()
    wrapped, batch = masked(model, masks={"x": "mask"}), pad_time(samples)
    rows = batch.with_data(wrapped.encode(batch.data, batch.mask)).unbind()
    assert_same(model, rows, each_alone(model.encode, samples))
    assert_same(model, list(wrapped.step((batch.data, batch.mask))), each_alone(model, samples))


def test_a_method_is_refused_where_it_would_run_a_plain_batch_unmasked():
    model, batch = Pooler(), Pad()(sequences())
    for masks, arguments in [({"x": "mask"}, [batch.data]), ({"y": "z"}, [batch.data, batch.mask])]:
        with pytest.raises(UnsupportedOperation, match=r"encode\(\) would run .* unmasked"):
            masked(model, masks=masks).encode(*arguments)
    wrapped = masked(model, masks={"x": None, "y": "z"})
    assert torch.equal(wrapped.encode(batch.data), model.encode(batch.data))


def test_a_method_may_not_give_its_layers_the_padded_batch_after_a_masked_call():
    class TwoBranches(Pooler):
        def step(self, batch):
            return self(*batch), self.embedding(batch[0])

        def forward(self, x, mask):
            return self.embedding(x).mean(1)

    model, batch = TwoBranches(), Pad()([torch.tensor([1, 2, 3]), torch.tensor([4])])
    model.embedding = nn.Embedding(5, 2)
    with pytest.raises(UnsupportedOperation, match=r"step\(\) would run .* unmasked"):
        masked(model, masks={"x": "mask"}).step((batch.data, batch.mask))


def test_a_mask_that_marks_the_padding_is_refused_where_no_row_is_full():
    batch = Pad(size=9)(sequences())
    with pytest.raises(UnsupportedOperation, match="True on the real positions"):
        masked(Pooler(), masks={"x": "mask"})(batch.data, ~batch.mask)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_mask_may_have_a_dim_of_one_to_broadcast_over_the_channels(channels):
    class Net(nn.Conv2d):
        def forward(self, x, mask):
            hidden = super().forward(super().forward(x))
            return (hidden * mask).sum((2, 3)) / mask.sum((2, 3))

    model = Net(channels, channels, 3, padding=1)
    samples = [torch.randn(channels, *size) for size in [(5, 9), (7, 4)]]
    batch = Pad(dims=(1, 2))(samples)
    together = masked(model, masks={"x": "mask"})(batch.data, batch.mask[:, None])
    alone = [model(x[None], torch.ones(1, 1, *x.shape[1:])) for x in samples]
    torch.testing.assert_close(together, torch.cat(alone))


def test_any_other_call_of_a_method_is_the_models_own():
    model, x = Pooler(), torch.randn(2, 3, 4).double()
    wrapped = masked(model)
    assert torch.equal(wrapped.encode(x), model.encode(x))
    assert wrapped.encode.__doc__ == "Give a row for each step."
    assert wrapped.frozen() is wrapped
    assert not model.conv.weight.requires_grad


def test_the_wrapper_counts_as_the_model_and_has_its_signature():
    wrapped = masked(Pooler(), masks={"x": "lengths"})
    assert isinstance(wrapped, Pooler)
    assert list(inspect.signature(wrapped.forward).parameters) == ["x", "mask", "lengths"]
    assert repr(wrapped).startswith("masked(Pooler(")


def test_a_sequential_can_still_be_indexed():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    wrapped = masked(model)
    wrapped[1] = nn.Tanh()
    assert (len(wrapped), wrapped[0], list(wrapped)) == (2, model[0], list(model))
    assert type(model[1]) is nn.Tanh
    assert masked(nn.ReLU())  # one with no length is still true


def test_wrapping_again_keeps_the_settings():
    model, samples = Pooler(), sequences()
    wrapped, batch = masked(masked(model, masks={"x": "mask"}), alone="conv"), pad_time(samples)
    assert_same(model, list(wrapped(batch.data, batch.mask)), each_alone(model, samples))


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_masked_and_has_parameters_of_its_own(copied):
    model, samples = Pooler(), sequences()
    wrapped, batch = masked(model, masks={"x": "lengths"}, alone="conv"), pad_time(samples)
    expected = torch.stack(each_alone(model, samples))
    wrapped(batch.data, lengths=batch.lengths)  # so that what it has learned is copied too
    other, encode = copied((wrapped, wrapped.encode))
    nn.init.zeros_(model.conv.weight)
    torch.testing.assert_close(other(batch.data, lengths=batch.lengths), expected)
    torch.testing.assert_close(encode(batch).mean(), expected)
    assert "lengths" in inspect.signature(other.forward).parameters

    other.conv = nn.Identity()  # the copy's tables are still those of its model
    torch.testing.assert_close(other(batch), batch.mean())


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

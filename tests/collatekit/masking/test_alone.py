"""`alone=`, and the refusal that names it."""

import copy
import math
import re
from ast import literal_eval

import pytest
import torch
from torch import nn

from collatekit import Padded, UnsupportedOperation, masked

from .helpers import Model, assert_exact_in_time, assert_same, pad_time, sequences


class Loop(nn.Module):
    """A Python loop over time, which can't be batched."""

    def forward(self, x):
        return torch.stack([x[:, : t + 1].mean(1) for t in range(x.size(1))], 1)


def block():
    return nn.Sequential(nn.Linear(4, 4), Loop())


def stack():
    return nn.Sequential(block(), nn.Tanh(), block()).double()


def advised(model, *batches):
    with pytest.raises(UnsupportedOperation) as refusal:
        masked(model)(*batches)
    return literal_eval(re.search(r"masked\(model, alone=(.*)\) runs", str(refusal.value))[1])


@pytest.mark.parametrize("alone", [Loop, "", ["0.1", "2"], (Loop, nn.Tanh), nn.Sequential])
@pytest.mark.parametrize("lengths", [(5, 2, 7, 4), (3, 3), (1,)])
def test_modules_run_alone_by_name_or_by_class(alone, lengths):
    assert_exact_in_time(model := stack(), sequences(lengths), alone=alone)
    assert isinstance(masked(model, alone=alone)(pad_time(sequences(lengths))), Padded)
    assert not any("forward" in vars(module) for module in model.modules())


def test_only_the_named_module_sees_single_samples():
    def note(m, x):
        seen.append((type(x), len(x)))
        return x

    seen, model = [], nn.Sequential(Model(note), Model(note))
    masked(model, alone="1")(pad_time(sequences()))
    assert [count for _, count in seen] == [4, 1, 1, 1, 1]
    assert {kind for kind, _ in seen[1:]} == {torch.Tensor}


def test_a_refusal_names_the_smallest_alone_that_gets_past_it():
    model, samples = stack(), sequences()
    assert advised(model, pad_time(samples)) == ["0.1", "2.1"]
    assert advised(model[0], pad_time(samples)) == "1"


def test_the_advice_climbs_past_a_module_that_cannot_run_alone():
    scale = Model(lambda m, x: x.sum() / math.sqrt(x.size(1)))  # a scalar
    inner = Model(lambda m, x: x * m.scale(x), scale=scale)
    model, samples = nn.Sequential(nn.Linear(4, 4), inner).double(), sequences()
    assert advised(model, pad_time(samples)) == "1"
    assert_exact_in_time(model, samples, alone="1")


def test_finding_the_advice_changes_no_statistics():
    norm = Model(lambda m, x: m.norm(x.mT).mT, norm=nn.BatchNorm1d(4))
    advised(nn.Sequential(Loop(), norm), pad_time(sequences()))
    assert norm.norm.num_batches_tracked == 0
    assert not norm.norm.running_mean.any()


def test_batchnorm_in_training_and_a_scalar_are_refused():
    norm = Model(lambda m, x: m.norm(Loop()(x).mT).mT, norm=nn.BatchNorm1d(4))
    for alone in ("", ()):
        with pytest.raises(UnsupportedOperation, match="BatchNorm in training would see one"):
            masked(norm, alone=alone)(pad_time(sequences()))
    assert_exact_in_time(norm.eval(), sequences(), alone="")
    with pytest.raises(UnsupportedOperation, match="a scalar"):
        masked(Model(lambda m, x: x.mean()), alone="")(pad_time(sequences()))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("lengths", [(5, 2, 7, 4), (3, 3)])
def test_a_state_with_two_dims_of_size_one_keeps_its_layout(batch_first, lengths):
    def last_state(m, x):
        output, (state, _) = m.rnn(x if batch_first else x.transpose(0, 1))
        return state[-1] + output.mean(int(batch_first))

    model = Model(last_state, rnn=nn.LSTM(4, 3, batch_first=batch_first))
    assert_exact_in_time(model, sequences(lengths), alone="rnn")
    assert type(masked(model, alone="")(pad_time(sequences(lengths)))) is torch.Tensor


def test_a_bag_without_a_batch_dim_runs_alone():
    def pool(m, x):
        bag = x.squeeze(0)
        return {"pooled": m.score(bag).t().softmax(1) @ bag, "name": "bag"}

    model, samples = Model(pool, score=nn.Linear(4, 1)), sequences()
    output = masked(model, alone=advised(model, pad_time(samples)))(pad_time(samples))
    assert output["name"] == "bag"
    assert_same(model, list(output["pooled"]), [model(x[None])["pooled"][0] for x in samples])


def test_a_plain_argument_is_split_if_it_has_a_row_for_each_sample():
    samples, plain = sequences(), torch.randn(4, 4).double()
    rows = masked(Model(lambda m, x, shift: x + shift[:, None]), alone="")(pad_time(samples), plain)
    torch.testing.assert_close(rows.unbind(), [x + plain[i] for i, x in enumerate(samples)])
    table = masked(Model(lambda m, x, weight: x @ weight), alone="")(pad_time(samples), plain)
    torch.testing.assert_close(table.unbind(), [x @ plain for x in samples])
    with pytest.raises(UnsupportedOperation, match="could be a table"):
        masked(Model(lambda m, x, either: x + either.sum(0)), alone="")(pad_time(samples), plain)


def test_an_object_that_the_samples_would_share_is_refused():
    class Cache:
        pass

    with pytest.raises(UnsupportedOperation, match="share one Cache"):
        masked(Model(lambda m, x, cache: x), alone="")(pad_time(sequences()), Cache())


def test_a_write_to_the_input_is_not_lost():
    model = Model(lambda m, x: m.relu(x) + x, relu=nn.ReLU(inplace=True))
    with pytest.raises(UnsupportedOperation, match="after a write"):
        masked(model, alone="relu")(pad_time(sequences()))


def test_a_list_of_modules_stands_for_its_members():
    model = Model(
        lambda m, x: m.layers[1](m.layers[0](x)), layers=nn.ModuleList([block(), block()])
    )
    assert_exact_in_time(model, sequences(), alone="layers")


def test_a_copy_of_the_wrapper_keeps_its_choice():
    wrapped, batch = masked(stack(), alone=Loop), pad_time(sequences())
    torch.testing.assert_close(copy.deepcopy(wrapped)(batch).data, wrapped(batch).data)


@pytest.mark.parametrize("alone", ["0.2", nn.LSTM])
def test_a_name_that_matches_nothing_is_an_error(alone):
    with pytest.raises(ValueError, match=r"matches no module.*\nFix"):
        masked(stack(), alone=alone)

"""`alone=`, and the refusal that names it."""

import copy
import math
import re
import threading
from ast import literal_eval
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from collatekit import Pad, Padded, UnsupportedOperation, masked
from collatekit.masking.trials import trial_run

from ..helpers import slow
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
    wrapped = masked(model, alone="1")
    wrapped(pad_time(sequences()))  # with its trials, which happen once
    seen.clear()
    wrapped(pad_time(sequences()))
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
    either = masked(Model(lambda m, x, table: x + table.sum(0)), alone="")(pad_time(samples), plain)
    torch.testing.assert_close(either.unbind(), [x + plain.sum(0) for x in samples])


# As many samples as features, classes and queries, so that no size tells them apart.
LENGTHS = [2, 5, 4]


def rows_alone(model, samples, *plain):
    """Each of `plain` has a value for each sample."""
    return [model(x[None], *own) for x, *own in zip(samples, *plain, strict=True)]


@pytest.mark.parametrize("with_labels", [True, False])
def test_a_bare_squeeze_does_not_give_the_diagonal(with_labels):
    pool = Model(lambda m, x: Loop()(x).mean(1).squeeze())
    model = Model(lambda m, x, *labels: m.head(m.pool(x)), pool=pool, head=nn.Linear(3, 3))
    samples = sequences(LENGTHS, 3)
    batch = pad_time(samples), *[torch.arange(3)] * with_labels
    with pytest.raises(UnsupportedOperation, match="no batch dim"):
        masked(model, alone="pool")(*batch)
    together = masked(model, alone=advised(model, *batch))(*batch)
    assert_same(model, list(together), rows_alone(model, samples))


@pytest.mark.parametrize("with_labels", [True, False])
def test_an_output_with_no_batch_dim_is_stacked_or_refused(with_labels):
    pool = Model(lambda m, x: x[0].mean(0))
    model = Model(lambda m, x, *labels: m.head(m.pool(x)), pool=pool, head=nn.Linear(3, 3))
    samples = sequences(LENGTHS, 3)
    batch = pad_time(samples), *[torch.arange(3)] * with_labels
    with pytest.raises(UnsupportedOperation, match=r'no batch dim.*\n.*alone=""'):
        masked(model, alone="pool")(*batch)
    assert_same(model, list(masked(model, alone="")(*batch)), rows_alone(model, samples))


BAGS = {
    "pooled": lambda x: x.squeeze(0).mean(0, keepdim=True),
    "put back": lambda x: x.squeeze(0).relu().unsqueeze(0),
    "a column": lambda x: x[0].mean(0)[:, None].expand(3, 3)[:, :1],
    "a score": lambda x: Loop()(x).mean((1, 2)).squeeze(),
}


@pytest.mark.parametrize("name", BAGS)
def test_a_module_for_one_bag_is_exact_with_the_advice(name):
    def head(m, x):
        return (x * m.scale).log_softmax(-1 if x.dim() and x.shape[-1] > 1 else 0) + x

    pool = Model(lambda m, x: BAGS[name](x))
    model = nn.Sequential(pool, Model(head, scale=nn.Parameter(torch.tensor(2.0))))
    samples = sequences(LENGTHS, 3)
    together = masked(model, alone=advised(model, pad_time(samples)))(pad_time(samples))
    expected = [x[0] if x.shape[:1] == (1,) else x for x in rows_alone(model, samples)]
    assert_same(model, list(together.unbind()), expected)


def test_rows_that_a_module_merged_are_not_taken_for_the_batch():
    rows = Model(lambda m, x: x.reshape(-1, 3))
    model = Model(lambda m, x: m.rows(x).view(len(x), -1, 3).mean(1), rows=rows)
    with pytest.raises(UnsupportedOperation, match="no batch dim"):
        masked(model, alone="rows")(pad_time(sequences((3, 3, 3), 3)))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_plain_argument_that_holds_padding_is_refused(side):
    model = Model(lambda m, x, other: x * other.double().mean(1)[:, None, None])
    batch, wrapped = Pad(side=side, size=8)(sequences(LENGTHS)), masked(model, alone="")
    for padded in (batch.mask, batch.data[..., 0], batch.mask * 107 - 100):
        with pytest.raises(UnsupportedOperation, match="holds padding"):
            wrapped(batch, padded)
    features = torch.randn(3, 5)  # as wide as the longest sample, by chance
    expected = rows_alone(model, batch.unbind(), features[:, None])
    torch.testing.assert_close(wrapped(batch, features).unbind(), [x[0] for x in expected])


def test_weights_that_start_at_zero_get_their_gradient():
    add, bias = Model(lambda m, x, bias: (x + bias).sin()), nn.Parameter(torch.zeros(3))
    model = Model(lambda m, x: m.add(x, 2 * m.bias), add=add, bias=bias)
    assert_exact_in_time(model, sequences(LENGTHS, 3), alone="add")


def test_a_change_to_an_argument_is_not_lost():
    def forward(m, x):
        m.double_it(features := {"x": m.linear(x)})
        return features["x"]

    double_it = Model(lambda m, features: features.update(x=features["x"] * 2))
    model = Model(forward, double_it=double_it, linear=nn.Linear(4, 4))
    with pytest.raises(UnsupportedOperation, match="changes a dict"):
        masked(model, alone="double_it")(pad_time(sequences()))
    assert_exact_in_time(model, sequences(), alone="")


def test_an_output_that_only_some_samples_have_is_refused():
    model = Model(lambda m, x: (x, x if x.size(1) > 2 else None))
    with pytest.raises(UnsupportedOperation, match="differ in their structure"):
        masked(model, alone="")(pad_time(sequences()))


def test_a_model_that_takes_a_gradient_is_advised_to_run_alone():
    def forces(m, x):
        return torch.autograd.grad((h := m.linear(x)).sin().sum(), h, create_graph=True)[0]

    model = Model(forces, linear=nn.Linear(4, 4))
    assert_exact_in_time(model, sequences(), alone=advised(model, pad_time(sequences())))


def by_zip(m, x, lengths):
    return torch.stack([m.rnn(row[:n])[0].mean(0) for row, n in zip(x, lengths)])  # noqa: B905


def by_own_mask(m, x, lengths):
    is_padding = torch.arange(int(max(lengths))) >= torch.as_tensor(lengths)[:, None]
    return m.attention(x, x, x, key_padding_mask=is_padding)[0][:, 0]


def by_packing(m, x, lengths):
    packed = pack_padded_sequence(x, torch.as_tensor(lengths), True, enforce_sorted=False)
    return pad_packed_sequence(m.rnn(packed)[0], batch_first=True)[0].sum(1)


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor])
@pytest.mark.parametrize("forward", [by_zip, by_own_mask, by_packing])
@pytest.mark.parametrize("lengths", [(2, 5, 4), *slow((5, 2, 4))])
def test_each_sample_gets_its_own_length(forward, kind, lengths):
    attention = nn.MultiheadAttention(3, 1, batch_first=True)
    model = Model(forward, attention=attention, rnn=nn.GRU(3, 3))
    samples, same = sequences(lengths, 3), sequences((3, 3, 3), 3)
    wrapped = masked(model, alone="")
    wrapped(pad_time(same), kind([3, 3, 3]))  # from which nothing can be learned
    expected = rows_alone(model, samples, [kind([n]) for n in lengths])
    assert_same(model, list(wrapped(pad_time(samples), kind(lengths))), [x[0] for x in expected])


def test_a_list_of_targets_is_split_and_a_pair_of_sizes_is_not():
    def forward(m, x, targets, size, count):
        boxes = torch.stack([target["boxes"].sum() for target in targets])
        return F.interpolate(x[:, None], size).reshape(count, -1) * boxes[:, None]

    model, samples = Model(forward), sequences((2, 5))
    targets = [{"boxes": torch.rand(n, 2).double()} for n in (2, 3)]
    together = masked(model, alone="")(pad_time(samples), targets, (3, 5), 2)
    expected = [model(x[None], [own], (3, 5), 1) for x, own in zip(samples, targets, strict=True)]
    torch.testing.assert_close(together, torch.cat(expected))


@pytest.mark.parametrize("training", [True, False])
def test_learned_queries_are_not_split(training):
    read = Model(lambda m, x, queries: (queries @ Loop()(x).mT).softmax(-1) @ x)
    model = Model(
        lambda m, x: m.read(x, m.queries.weight * 2), read=read, queries=nn.Embedding(3, 3)
    )
    assert_exact_in_time(model.train(training), sequences(LENGTHS, 3), alone="read")


def test_a_plain_argument_that_no_trial_can_place_is_refused():
    model = Model(lambda m, x, queries: (queries @ x[0].T).softmax(-1) @ x[0])
    with pytest.raises(UnsupportedOperation, match=r"\(a tensor of \[3, 3\]\) could be a table"):
        masked(model, alone="")(pad_time(sequences(LENGTHS, 3)), torch.randn(3, 3).double())


def hidden_state(m, x):
    output, m.state = m.rnn(x, m.state)
    return output


def first_seen(m, x):
    m.state = x.mean(1, keepdim=True) if m.state is None else m.state
    return x - m.state


def in_a_buffer(m, x):
    return x + m.buffer.add_(x.detach().mean())


def in_an_object(m, x):
    m.box.calls += 1
    return x * m.box.calls


def in_a_list(m, x):
    m.past.append(float(x.detach().sum()))
    return x + sum(m.past)


@pytest.mark.parametrize(
    "forward", [hidden_state, first_seen, in_a_buffer, in_an_object, in_a_list]
)
def test_state_that_would_flow_from_sample_to_sample_is_refused(forward):
    kept = {"state": None, "buffer": nn.Buffer(torch.zeros(())), "past": []}
    model = Model(forward, rnn=nn.GRU(3, 3, batch_first=True), box=SimpleNamespace(calls=0), **kept)
    with pytest.raises(UnsupportedOperation, match="keeps state"):
        masked(model, alone="")(pad_time(sequences(LENGTHS, 3)))
    assert (model.state, model.buffer, model.past) == (None, 0, [])


def test_a_state_that_fades_in_the_long_samples_is_found_in_the_short_one():
    model = Model(
        lambda m, x: hidden_state(m, x)[:, -1], rnn=nn.GRU(3, 3, batch_first=True), state=None
    )
    with pytest.raises(UnsupportedOperation, match="keeps state"):
        masked(model, alone="")(pad_time(sequences((300, 2, 300), 3)))
    assert model.state is None


def test_what_a_module_keeps_may_stay_unread_but_is_refused_if_its_parent_reads_it():
    def keep(m, x):
        m.mean = x.mean(1, keepdim=True)
        return F.dropout(x, 0.5, m.training)

    unread = Model(lambda m, x: m.keep(m.linear(x)), keep=Model(keep), linear=nn.Linear(3, 3))
    masked(unread, alone="keep")(pad_time(sequences(LENGTHS, 3)))  # dropout is no state
    assert_exact_in_time(unread.eval(), sequences(LENGTHS, 3), alone="keep")
    read = Model(lambda m, x: m.keep(x) - m.keep.mean, keep=Model(keep))
    with pytest.raises(UnsupportedOperation, match=r'keeps state.*\n.*alone=""'):
        masked(read, alone="keep")(pad_time(sequences(LENGTHS, 3)))


def test_the_whole_model_is_advised_where_its_parts_cannot_run_alone():
    def forward(m, x):
        cache = SimpleNamespace()
        return m.loop(x, cache) * m.loop(x, cache).shape[0]

    model = Model(forward, loop=Model(lambda m, x, cache: Loop()(x)))
    assert advised(model, pad_time(sequences())) == ""


def test_the_advice_holds_for_batches_in_which_other_modules_of_the_class_are_refused():
    class Even(nn.Module):
        def forward(self, x):
            return x[:, ::2] if x.shape[1] % 2 == 0 else x[:, 1::2]

    model = nn.Sequential(nn.Linear(4, 4), Even(), Even()).double()
    alone = advised(model, pad_time(sequences((4, 5))))  # both are 2 long at the second
    assert_exact_in_time(model, sequences((4, 7)), alone=alone)


def test_threads_get_their_own_results_and_leave_the_model_as_it_was():
    def meet(m, x):
        if threading.get_ident() not in have_met:  # once, since later calls may hold a lock
            have_met.add(threading.get_ident())
            both_inside.wait(60)
        return Loop()(x)

    model, both_inside, have_met = Model(meet), threading.Barrier(2), {threading.get_ident()}
    wrapped, batches = masked(model, alone=""), [sequences((2, n)) for n in (3, 4)]
    wrapped(pad_time(batches[0]))
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda samples: wrapped(pad_time(samples)).unbind(), batches))
    assert len(have_met) == 3
    assert not both_inside.broken  # a trial would swallow the barrier's error
    assert "forward" not in vars(model)
    torch.testing.assert_close(outputs, [[Loop()(x[None])[0] for x in own] for own in batches])


def test_a_trial_leaves_the_generator_of_the_batchs_device_as_it_was(monkeypatch):
    def fork(devices, device_type):
        forked.append((devices, device_type))
        return nullcontext()

    forked = []
    monkeypatch.setattr(torch.random, "fork_rng", fork)
    with FakeTensorMode():
        x = torch.empty(2, device="cuda:1")
    with trial_run(nn.Identity(), ((x,), {})):
        assert ([torch.device("cuda:1")], "cuda") in forked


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

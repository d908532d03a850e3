"""What published models do, although they were never written for `masked`."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from collatekit import Packed, masked
from collatekit.masking import UnsupportedOperation

from .helpers import Model, assert_exact_in_time, assert_same, images, pad, pad_time, sequences
from .test_compile import TRACED

LENGTHS = pytest.mark.parametrize("lengths", [(5, 2, 7, 4), (3, 3), (4,)], ids=str)


def model_of(step):
    """A linear layer, so that there are gradients, and then `step`."""
    torch.manual_seed(0)
    return Model(
        lambda m, x, *rest: step(m, m.linear(x), *rest),
        linear=nn.Linear(4, 4),
        lstm=nn.LSTM(4, 2, batch_first=True, bidirectional=True),
        gru=nn.GRU(4, 4),
        seeds=nn.Parameter(torch.randn(1, 3, 4)),
    )


def assert_exact_with_lengths(step, lengths):
    model, samples = model_of(step), sequences(lengths)
    together = masked(model)(pad_time(samples), torch.tensor(lengths))
    alone = [model(x[None], torch.tensor([len(x)]))[0] for x in samples]
    assert_same(model, list(together.unbind()), alone)


def pack(x, lengths):
    return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)


def unpacked_mean(m, x, lengths):
    output, _ = m.lstm(pack(x, lengths))
    return pad_packed_sequence(output, batch_first=True)[0].mean(1)


def last_state(m, x, lengths):
    _, (state, _) = m.lstm(pack(x, lengths.tolist()))
    return x + torch.cat([state[0], state[1]], 1)[:, None] / x.size(1)


def changed_while_packed(m, x, lengths):
    packed = pack(x, lengths)
    output, _ = m.lstm(packed._replace(data=F.layer_norm(m.linear(packed.data), [4])))
    return pad_packed_sequence(output, batch_first=True)[0]


def given_state(m, x, lengths):
    packed = pack_padded_sequence(x.transpose(0, 1), lengths, enforce_sorted=False)
    output, state = m.gru(packed, x.mean(1)[None])
    return (pad_packed_sequence(output)[0] + state).transpose(0, 1)


def sorted_by_hand(m, x, lengths):
    lengths, order = lengths.sort(descending=True)
    ordered = x[order].flip(1).roll(1, 1) / x.size(1)
    output, _ = m.lstm(pack_padded_sequence(ordered, lengths, batch_first=True))
    output, _ = pad_packed_sequence(output, batch_first=True)
    return (output + ordered).softmax(1)[order.argsort()] + x


def sizes_of_a_sorted_batch(m, x, lengths):
    lengths, order = lengths.sort(descending=True)
    ordered = x[order] + x.new_ones(x[order].shape).cumsum(1)
    mean = ordered.sum(1) / torch.full((ordered.size(0), 1), x.size(1))
    return (mean + ordered[torch.arange(len(x)), lengths - 1])[order.argsort()]


def last_step_by_length(m, x, lengths):
    return x[torch.arange(x.size(0)), lengths - 1]


def padding_zeroed_row_by_row(m, x, lengths):
    for row, length in enumerate(lengths):
        x[row, length - 1 :] = 0
    return x.mean(1)


def shorter_than_the_sample(m, x, lengths):
    output, _ = m.lstm(pack(x, lengths // 2))
    return pad_packed_sequence(output, batch_first=True)[0]


def total_length(m, x, lengths):
    output, _ = m.lstm(pack(x, lengths - 1))
    return x + pad_packed_sequence(output, True, 0.5, total_length=x.size(1))[0]


def fixed_total_length(m, x, lengths):
    return pad_packed_sequence(pack(x, lengths), True, total_length=9)[0]


def padded_for_a_maximum(m, x, lengths):
    return (pad_packed_sequence(pack(x, lengths), True, -torch.inf)[0] * m.seeds[0, 0]).amax(1)


def lengths_from_values(m, x, _):
    output, lengths = pad_packed_sequence(pack(x, (x[..., 0] < 99).sum(1).cpu()), True)
    return output.sum(1) / lengths[:, None]


def mask_from_lengths(m, x, lengths):
    is_real = torch.arange(x.size(1))[None] < lengths[:, None] - 1
    return x.masked_fill(~is_real[..., None], -9).softmax(1)


def mask_from_the_longest(m, x, lengths):
    is_real = torch.arange(lengths.max())[None] < lengths[:, None]
    return (x * is_real[..., None]).sum(1)


def mask_from_the_longest_as_an_int(m, x, lengths):
    steps = torch.arange(lengths.max().item()).unsqueeze(0).expand(len(lengths), -1)
    return x.masked_fill((steps >= lengths.unsqueeze(1)).unsqueeze(2), 0).sum(1)


def additive_mask_from_the_longest(m, x, lengths):
    is_real = torch.arange(lengths.max()) < lengths[:, None]
    weights = (x @ x.mT + is_real.double().log()[:, None]).softmax(2)
    return weights @ x * is_real[..., None].expand(x.size())


def mask_row_by_row(m, x, lengths):
    mask = torch.zeros(x.size(0), x.size(1), dtype=torch.bool)
    for row, length in enumerate(lengths):
        mask[row, : length - 1] = True
    return x * mask[..., None]


def old_mask_row_by_row(m, x, lengths):
    mask = torch.BoolTensor(x.size()).fill_(0).cpu()
    for row, length in enumerate(lengths.tolist()):
        mask[row].narrow(0, length - 1, mask[row].size(0) - length + 1).fill_(1)
    return x.masked_fill(mask, 3)


WITH_LENGTHS = [
    unpacked_mean,
    last_state,
    changed_while_packed,
    given_state,
    sorted_by_hand,
    sizes_of_a_sorted_batch,
    last_step_by_length,
    padding_zeroed_row_by_row,
    shorter_than_the_sample,
    total_length,
    fixed_total_length,
    padded_for_a_maximum,
    lengths_from_values,
    mask_from_lengths,
    mask_from_the_longest,
    mask_from_the_longest_as_an_int,
    additive_mask_from_the_longest,
    mask_row_by_row,
    old_mask_row_by_row,
]


@LENGTHS
@pytest.mark.parametrize("step", WITH_LENGTHS)
def test_a_model_that_uses_its_own_lengths_is_exact(step, lengths):
    assert_exact_with_lengths(step, lengths)


def test_a_packed_sequence_comes_back_as_it_does_from_the_model():
    model, lengths = model_of(lambda m, x, n: m.lstm(pack(x, n))[0]), torch.tensor([5, 2, 7, 4])
    batch = pad_time(sequences())
    output = masked(model)(batch, lengths)
    assert {type(part) for part in output} == {torch.Tensor}
    torch.testing.assert_close(output, model(batch.data, lengths))


def first_row_only(m, x, lengths):
    mask = x.new_ones(x.shape)
    mask[0, :1] = 0  # alone, that is each sample's own row
    return x * mask


def centred_while_packed(m, x, lengths):
    packed = pack(x, lengths)
    return pad_packed_sequence(packed._replace(data=packed.data - packed.data.mean(0)))[0]


def summed_while_packed(m, x, lengths):
    packed = pack(x, lengths)
    return pad_packed_sequence(packed._replace(data=packed.data.cumsum(0)))[0]


REFUSED = {
    "packed values, which mixes the samples": summed_while_packed,
    "a reduction of packed values": centred_while_packed,
    "past the end of sample 1": lambda m, x, n: pack(x, n.clamp(min=3)).data,
    "give it as a Padded": lambda m, x, n: x * (torch.arange(7) >= 7 - n[:, None])[..., None],
    r"float\(\) gives the samples": lambda m, x, n: x.sum(1) / (float(x.numel()) / x.size(0)),
    "in another order": lambda m, x, n: x[n.argsort()],
    "batch in different orders": lambda m, x, n: x + x[n.argsort()],
    "div meets dims that have": lambda m, x, n: x[n.argsort()].sum(1) / x.mean(1),
    "__getitem__ works across": lambda m, x, n: torch.cat([x[row] for row in range(4)]),
    "picks from the batch dim": lambda m, x, n: x[n * 0],
    "some rows of the batch": first_row_only,
    "split works across the batch": lambda m, x, n: x.split(2)[0],
    "chunk works across the batch": lambda m, x, n: torch.cat([x, x, x]).chunk(2)[0],
    "cat meets the sizes": lambda m, x, n: torch.cat([x, x[:, 1:]]),
    "among those of all samples": lambda m, x, n: torch.isin(x, x[:, :1]),
    "one number for a key": lambda m, x, n: x * {5: 2}.get(x.size(1), 1),
    "for a key, and gets": lambda m, x, n: x * (x.size(1) in {2, 5}),
    "scatter reads past the end": lambda m, x, n: x.scatter(1, n[:, None, None] * 0 + 3, 1.0),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_would_mix_the_samples_or_read_the_padding_is_refused(words):
    with pytest.raises(UnsupportedOperation, match=words):
        masked(model_of(REFUSED[words]))(pad_time(sequences()), torch.tensor([5, 2, 7, 4]))


def test_a_module_that_runs_alone_is_not_given_sorted_rows():
    def forward(m, x, lengths):
        lengths, order = lengths.sort()
        return m.scale(x[order], lengths)[order.argsort()]

    model = Model(forward, scale=Model(lambda _, x, lengths: x * lengths[:, None, None]))
    with pytest.raises(UnsupportedOperation, match="has sorted"):
        masked(model, alone="scale")(pad_time(sequences()), torch.tensor([5, 2, 7, 4]))


def attend_with_folded_heads(query, keys):
    q, k = torch.cat(query.split(2, 2), 0), torch.cat(keys.chunk(2, 2), 0)
    mixed = q.bmm(k.transpose(1, 2)).softmax(2).bmm(k)
    return torch.cat(mixed.split(query.size(0), 0), 2)


def two_views(m, x):
    both = torch.cat([x, x.flip(1)]).cumsum(1)
    three = torch.cat([both, x])
    return both[: x.size(0)] * both[x.size(0) :] + three.chunk(3)[1]


def overlap_and_add(m, x):
    places = torch.arange(x.size(1) + 1).unfold(0, 2, 1)
    places = x.new_tensor(places).long().view(-1)
    result = x.new_zeros(x.size(0), x.size(1) + 1, 2)
    result.index_add_(1, places, x.view(x.size(0), -1, 2))
    return result


@functools.lru_cache(maxsize=1)
def cached_positions(shape):
    return torch.arange(shape[1]).expand(shape[0], -1)[..., None]


STEPS = {
    "folded heads": lambda m, x: attend_with_folded_heads(x, x),
    "folded heads of learned queries": lambda m, x: attend_with_folded_heads(
        x, attend_with_folded_heads(m.seeds.repeat(x.size(0), 1, 1), x)
    ),
    "two views in one batch": two_views,
    "old constructor of a shape": lambda m, x: x + torch.Tensor(x.size()).fill_(1).to(x).cumsum(1),
    "old constructor of sizes": lambda m, x: (
        x + torch.LongTensor(x.size(1), 4).fill_(1).cumsum(0).to(x)
    ),
    "old constructor of a fixed size": lambda m, x: x + torch.Tensor(x.shape[2:]).fill_(1).sum(),
    "a shape as data": lambda m, x: x * torch.tensor(x.shape[2:]),
    "new_tensor": lambda m, x: x * x.new_tensor([1, 2, 3, 4]) * x.new_tensor(x),
    "overlap and add": overlap_and_add,
    "scatter to classes": lambda m, x: x.scatter(2, x.argmax(2, keepdim=True), 0.9),
    "scatter in time": lambda m, x: torch.zeros_like(x).scatter_(1, x.argsort(1), x.sin()),
    "sums by group": lambda m, x: x[:, :2].scatter_add(1, (x > 0).long(), x),
    "maxima by group": lambda m, x: x[:, :2].scatter_reduce(1, (x > 0).long(), x - 1, "amax"),
    "flat rows with a dim in front": lambda m, x: x.view(-1).view(1, -1).view(x.shape),
    "isin": lambda m, x: x * torch.isin(x.argmax(2), torch.tensor([0, 2]))[..., None],
    "a shape as a cache's key": lambda m, x: x + cached_positions(x.shape),
    "adaptive max pool": lambda m, x: F.adaptive_max_pool1d(x.mT, 1),
    "max pool as long as the input": lambda m, x: F.max_pool1d(x.mT, x.size(1)),
    "adaptive pool of one dim": lambda m, x: (
        F.adaptive_max_pool2d(x[:, None], (1, None)) + F.adaptive_avg_pool2d(x[:, None], (1, None))
    ),
    "pool of one dim": lambda m, x: (
        F.max_pool2d(x[:, None], (x.size(1), 1)) + F.avg_pool2d(x[:, None], (x.size(1), 1))
    ),
    "cdist": lambda m, x: torch.cdist(x, x[:, 1:] + 1) + torch.cdist(x, m.seeds, p=1)[..., :1],
    "diagonal": lambda m, x: (x @ x.mT).diagonal(dim1=1, dim2=2)[..., None] * x,
    "other diagonals": lambda m, x: torch.cat([x.diagonal(1, 1, 2), x.diagonal(-1, -2, -1)], 1),
}
IN_ONE_GRAPH = [
    "folded heads",
    "old constructor of a shape",
    "isin",
    "adaptive max pool",
    "max pool as long as the input",
    "cdist",
    "diagonal",
]
pytestmark = pytest.mark.filterwarnings("ignore:To copy construct", "error:masked")


def assert_exact(model, wrapped, samples):
    together = wrapped(pad_time(samples))
    assert_same(model, list(together.unbind()), [model(x[None])[0] for x in samples])


@LENGTHS
@pytest.mark.parametrize("name", STEPS)
def test_an_idiom_is_exact(name, lengths):
    model = model_of(STEPS[name])
    assert_exact(model, masked(model), sequences(lengths))


@pytest.mark.parametrize("name", IN_ONE_GRAPH)
def test_an_idiom_compiles(name):
    model = model_of(STEPS[name])
    wrapped = masked(model, compile=TRACED)
    for lengths in [(5, 2, 7, 4), (7, 6, 3, 3)]:
        assert_exact(model, wrapped, sequences(lengths))


def test_an_old_constructor_works_in_inference_mode():
    model, samples = model_of(STEPS["old constructor of a shape"]), sequences()
    with torch.inference_mode():
        together = masked(model)(pad_time(samples))
        torch.testing.assert_close(together.unbind()[1], model(samples[1][None])[0])


def test_a_global_max_pool_gives_a_ties_gradient_to_one_pixel():
    model = Model(lambda m, x: F.adaptive_max_pool2d(x - x.detach(), 1))
    samples = [x.requires_grad_() for x in images()]
    together = torch.autograd.grad(masked(model)(pad(samples, 0.0)).sum(), samples)
    alone = torch.autograd.grad(sum(model(x[None]).sum() for x in samples), samples)
    torch.testing.assert_close(together, alone)


FLATTENED = {
    "batch first": lambda m, x: x.view(-1, 4).log_softmax(1),
    "time first": lambda m, x: x.transpose(0, 1).reshape(-1, 4),
    "all of it": lambda m, x: x.mT.flatten(),
    "in the last dim": lambda m, x: x.view(-1, 4).t(),
    "two blocks": lambda m, x: torch.cat([x, -x]).view(-1, 4),
}


@LENGTHS
@pytest.mark.parametrize("compile", [False, TRACED], ids=["eager", "traced"])
@pytest.mark.parametrize("name", FLATTENED)
def test_a_flattened_output_comes_back_packed(name, compile, lengths):
    model, samples = model_of(FLATTENED[name]), sequences(lengths)
    together = masked(model, compile=compile)(pad_time(samples))
    assert type(together) is Packed
    assert_same(model, together.unbind(), [model(x[None]) for x in samples])


def sorted_packing(m, x):
    output, (state, _) = m.lstm(pack_padded_sequence(x, [7, 5, 4, 2], batch_first=True))
    return pad_packed_sequence(output, batch_first=True)[0] + state.sum((0, 2))[:, None, None]


@pytest.mark.parametrize("step", [sorted_packing, *FLATTENED.values(), *STEPS.values()])
def test_an_idiom_reads_nothing_back(step):
    """A tensor on the meta device has no values to read."""
    cached_positions.cache_clear()
    model, batch = model_of(step).to("meta"), pad_time(sequences((7, 5, 4, 2))).to("meta")
    model.function = with_tables_on_meta(model.function)
    sum(x.sum() for x in masked(model)(batch).unbind()).backward()
    assert model.linear.weight.grad.is_meta


def with_tables_on_meta(function):
    def forward(*arguments):
        with torch.device("meta"):
            return function(*arguments)

    return forward


TOO_SHORT = {
    "convolution": lambda m, x: F.conv1d(x.mT, m.seeds.mT),
    "pooling": lambda m, x: F.max_pool1d(x.mT, 3),
    "unfold": lambda m, x: x.unfold(1, 3, 1),
    "position": lambda m, x: x[:, 2],
    "narrow": lambda m, x: x.narrow(1, 0, 3),
    "topk": lambda m, x: x.topk(3, 1).values,
    "maximum of nothing": lambda m, x: x[:, 2:].amax(1),
    "pool of nothing": lambda m, x: F.adaptive_max_pool1d(x[:, 2:].mT, 1),
    "rnn on nothing": lambda m, x: m.lstm(x[:, 2:])[0],
    "reflection": lambda m, x: F.pad(x.mT, (2, 2), mode="reflect"),
}


@pytest.mark.parametrize("name", TOO_SHORT)
def test_a_sample_that_is_too_short_is_named(name):
    model, samples = model_of(TOO_SHORT[name]), sequences((5, 7, 2, 4))
    with pytest.raises((RuntimeError, IndexError)):
        model(samples[2][None])
    with pytest.raises(UnsupportedOperation, match=r"^[^\n]*sample 2.*\nFix: .*fails alone"):
        masked(model)(pad_time(samples))


WITH_A_NUMBER = {
    "uniform_": lambda x, number: x + torch.zeros_like(x).uniform_(number, number),
    "normal_": lambda x, number: x + torch.zeros_like(x).normal_(number, 0),
    "full_like": lambda x, number: x * torch.full_like(x, number),
    "masked_fill": lambda x, number: x.masked_fill(x > 0, number),
    "masked_fill_": lambda x, number: x.masked_fill_(x > 0, number),
    "hardtanh": lambda x, number: F.hardtanh(x, -number, number),
    "in place": lambda x, number: F.leaky_relu(x, number, inplace=True) + x,
    "time-major": lambda x, number: F.softplus(x.transpose(0, 1), number).transpose(0, 1),
    "pooled": lambda x, number: F.leaky_relu(x.mean(1), number),
}


@LENGTHS
@pytest.mark.parametrize("name", WITH_A_NUMBER)
def test_a_tensor_made_of_sizes_can_stand_for_a_number(name, lengths):
    """As in NEFTune, whose noise is scaled by the length."""

    def forward(m, x):
        number = 1 / torch.sqrt(torch.tensor(x.size(1) * x.size(2)))
        return WITH_A_NUMBER[name](m.linear(x), number).cumsum(1)

    assert_exact_in_time(Model(forward, linear=nn.Linear(4, 4)), sequences(lengths))


def while_packed(step):
    def forward(m, x, lengths):
        packed = pack(x, lengths)
        output, _ = m.lstm(packed._replace(data=step(m, packed.data)))
        return pad_packed_sequence(output, batch_first=True)[0]

    return forward


KEEPS_ROWS = {
    "a gate": lambda m, x: x * m.linear(x).sigmoid() + F.dropout(x, 0.0),
    "in place": lambda m, x: m.linear(x).add_(x).relu_(),
    "halves": lambda m, x: torch.cat(x.chunk(2, -1)[::-1], -1),
    "heads": lambda m, x: x.view(-1, 2, 2).softmax(-1).flatten(1) * x[:, :1],
    "a product with weights": lambda m, x: x @ m.linear.weight.T,
    "glu": lambda m, x: F.glu(torch.cat([x, x], 1)),
}
MIXES_ROWS = {
    "a product": lambda m, x: x @ x.T @ x,
    "linear": lambda m, x: F.linear(x, x)[:, :4],
    "einsum": lambda m, x: torch.einsum("id,jd,je->ie", x, x, x),
    "attention": lambda m, x: F.scaled_dot_product_attention(x, x, x),
    "distances": lambda m, x: torch.cdist(x, x)[:, :4],
    "a pool": lambda m, x: F.max_pool1d(x.T, 3, 1, 1).T,
    "a softmax of the transpose": lambda m, x: x.T.softmax(1).T,
    "a norm of everything": lambda m, x: F.layer_norm(x, x.shape),
    "a shift": lambda m, x: torch.cat([x[1:], x[:1]]),
    "indices": lambda m, x: x[torch.arange(len(x)).flip(0)],
    "a broadcast": lambda m, x: (x[:, :1] * x[:, 0])[:, :4],
}


@pytest.mark.parametrize("name", KEEPS_ROWS)
def test_a_step_that_keeps_packed_rows_apart_is_exact(name):
    assert_exact_with_lengths(while_packed(KEEPS_ROWS[name]), (5, 2, 7, 4))


@pytest.mark.parametrize("name", MIXES_ROWS)
def test_a_step_that_mixes_packed_rows_is_refused(name):
    model, lengths = model_of(while_packed(MIXES_ROWS[name])), (5, 6, 7, 4)
    with pytest.raises(UnsupportedOperation, match="may mix their rows"):
        masked(model)(pad_time(sequences(lengths)), torch.tensor(lengths))

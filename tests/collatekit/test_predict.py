import random
import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.testing import assert_close

from collatekit import Collate, CollateError, Maybe, MicroBatches, Pack, Pad, Stack, masked, predict

from .helpers import slow

pytestmark = pytest.mark.filterwarnings("error:predict ran")

NOTHING = nn.Identity()
PADS = [Pad(), Pad(side="left"), Pad(size=4), Pad(multiple_of=2, side="left")]
LIMITS = [{}, {"batch_size": 1}, {"batch_size": 3}, {"batch_size": 4}, {"budget": 8}]


def on(samples, collate, forward, **options):
    return predict(NOTHING, samples, collate, forward=lambda _, batch: forward(batch), **options)


def on_data(net, batch):
    return net(batch.data)


@contextmanager
def slowly(reason):
    with pytest.warns(UserWarning, match=reason) as caught:
        yield
    assert len(caught) == 1


@given(
    st.lists(st.integers(0, 4), max_size=9),
    st.integers(1, 4),
    st.sampled_from(PADS),
    st.sampled_from(LIMITS),
    st.booleans(),
)
def test_only_padding_is_cut_though_batch_length_and_features_coincide(
    lengths, size, pad, limit, sort
):
    samples = [torch.randn(n, size) for n in lengths]

    def forward(x):
        return {
            "steps": x.data,
            "pooled": (x.sum(), None),
            "pairs": x.data @ x.data.mT,
            "padded": x,
            "packed": x.to_packed(),
            "lengths": x.lengths.tolist(),
            "count": x.lengths,
        }

    sizes = lengths if sort or "budget" in limit else None
    expected = [
        {"steps": x, "pooled": (x.sum(0), None), "pairs": x @ x.T, "padded": x, "packed": x}
        | {"lengths": len(x), "count": torch.tensor(len(x))}
        for x in samples
    ]
    assert_close(on(samples, pad, forward, sizes=sizes, **limit), expected)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=6), st.integers(1, 3), st.integers(2, 3))
def test_a_row_for_each_packed_item_goes_to_its_sample(lengths, size, batch_size):
    samples = [torch.randn(n, size) for n in lengths]
    results = on(samples, Pack(), lambda x: (x.values, x.sum()), batch_size=batch_size)
    assert_close(results, [(x, x.sum(0)) for x in samples])


def test_time_major_outputs_and_a_packed_sequence_are_split_too():
    gru, samples = nn.GRU(3, 3, num_layers=3), [torch.randn(n, 3) for n in (2, 3, 1)]

    def forward(gru, x):
        packed, state = gru(pack_padded_sequence(x.data, x.lengths, True, enforce_sorted=False))
        return packed, state, gru(x.data.transpose(0, 1))[0]

    assert_close(
        predict(gru, samples, Pad(), forward=forward), [(*gru(x), gru(x)[0]) for x in samples]
    )


@pytest.mark.parametrize("batch_size", [2, 3])
def test_a_strided_output_is_exact_bare_and_quick_through_masked(batch_size):
    net = nn.Conv2d(1, 2, 3, stride=2)
    images, pad = [torch.rand(1, *size) for size in [(9, 5), (5, 9), (3, 4)]], Pad(dims=(-2, -1))
    expected = list(map(net, images))
    with slowly(r"can't be split.*\n.*masked\(model\)"):
        assert_close(predict(net, images, pad, forward=on_data, batch_size=batch_size), expected)
    assert_close(predict(masked(net), images, pad, batch_size=batch_size), expected)


@pytest.mark.parametrize(
    ("lengths", "pad", "batch_size"),
    [((9, 30, 5), Pad(dims=-1, size=32), 3), ((30, 30, 30, 9), Pad(dims=-1), 2)],
)
def test_a_strided_length_is_not_taken_for_a_fixed_one(lengths, pad, batch_size):
    net, clips = nn.Conv1d(4, 2, 3, stride=2), [torch.randn(4, n) for n in lengths]
    with slowly("can't be split"):
        results = predict(net, clips, pad, forward=on_data, batch_size=batch_size)
    assert_close(results, list(map(net, clips)))


def test_a_cut_that_fits_only_the_shortest_sample_is_not_taken():
    def forward(x):
        return F.pad(x, (0, -x.shape[1] % 4))  # a sample of 4 keeps its length

    samples = [torch.rand(n) for n in [4, 5, 6, 7] + [4] * 8]  # the last ones run first
    with slowly("can't be split"):
        results = on(samples, Pad(), lambda x: forward(x.data), batch_size=4)
    assert_close(results, [forward(x[None])[0] for x in samples])


def test_a_mean_leaves_the_padding_out_and_a_slice_loses_no_value():
    with slowly("equal size together, since a sample's output has other values"):
        means = on([[8.0], [5.0, 6.0, 7.0]], Pad(), lambda x: x.data.mean(1))
    assert [mean.item() for mean in means] == [8, 6]
    with slowly("can't be split"):
        rests = on([[1, 2], [3, 4, 5]], Pad(), lambda x: x.data[:, 1:])
    assert [rest.tolist() for rest in rests] == [[2], [4, 5]]


@pytest.mark.parametrize("lengths", [(30, 5, 6), (1, 30, 1), (1, 1), (1,)])
def test_packed_items_keep_their_dims_of_size_one(lengths):
    net, bags = nn.Linear(4, 1), [torch.randn(n, 4) for n in lengths]
    options = {"sizes": lengths, "budget": 32, "forward": lambda net, x: net(x.values)}
    assert_close(predict(net, bags, Pack(), **options), list(map(net, bags)))


@pytest.mark.parametrize("documents", [[[[1], [2, 3]], [[4, 5, 6, 7]], [[8]]], [[[1]], [[2, 3]]]])
def test_the_padding_inside_a_packed_field_goes_too(documents):
    results = on(documents, Pack(Pad()), lambda x: (x, x.values, x.values.data))
    for (whole, items, data), document in zip(results, documents, strict=True):
        sentences = list(map(torch.tensor, document))
        assert_close((whole, items, data), (sentences, sentences, pad_sequence(sentences, True)))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("batch_first", [True, False])
def test_the_padding_of_a_plain_collate_is_found_too(side, batch_first):
    samples = [torch.rand(1 + i % 3) for i in range(30)]
    collate = partial(pad_sequence, batch_first=batch_first, padding_side=side)
    results = on(samples, collate, lambda x: (x, x.sum(int(batch_first))))
    assert_close(results, [(x, x.sum()) for x in samples])


@pytest.mark.parametrize(
    ("forward", "alone", "reason"),
    [
        (lambda x: {"loss": x.data.sum()}, lambda x: {"loss": x.sum()}, r"output\['loss'\] can't"),
        (lambda x: x.data.sum(0), lambda x: x, "can't be split"),
        (lambda x: (x, 0.5), lambda x: (x, 0.5), r"output\[1\] is one float"),
        (lambda x: x.data.flip(0), lambda x: x, "other values"),
        (lambda x: x.data.cumsum(0), lambda x: x, "other values"),
        (lambda x: [x.data.sum(1).item()], lambda x: x.sum().item(), "on a batch it raises"),
    ],
)
def test_what_is_no_row_per_sample_runs_one_at_a_time(forward, alone, reason):
    samples = [torch.rand(2 + i % 2) for i in range(24)]
    with slowly(f"one sample at a time, since .*{reason}"):
        assert_close(on(samples, Pad(size=5), forward), list(map(alone, samples)))


def test_a_collate_that_sorts_or_pops_does_not_mix_up_the_samples():
    def collate(samples):
        samples.sort(key=lambda sample: -len(sample["x"]))
        return pad_sequence([sample.pop("x") for sample in samples], True)

    samples = [{"x": torch.rand(1 + i % 4)} for i in range(20)]
    with slowly("equal size together"):
        assert_close(on(samples, collate, lambda x: x.sum(1)), [s["x"].sum() for s in samples])


def test_a_max_that_the_padding_wins_for_one_unchecked_sample_is_found():
    samples = [torch.rand(2 + i % 20, 3) for i in range(100)]
    samples[57] = -samples[57]
    with slowly("padding reaches the results"):
        assert_close(on(samples, Pad(), lambda x: x.data.amax(1)), [x.amax(0) for x in samples])


def test_such_a_max_is_found_behind_an_embedding_too():
    words = nn.Embedding.from_pretrained(torch.tensor([[0.0], [1.0], [-1.0]]))
    samples = [[1] * (2 + i % 20) for i in range(100)]
    samples[57] = [2] * 19
    with slowly("padding reaches the results"):
        results = predict(words, samples, Pad(), forward=lambda m, x: m(x.data).amax((1, 2)))
    assert [x.item() for x in results] == [-1 if i == 57 else 1 for i in range(100)]


@pytest.mark.parametrize(("count", "batch_size"), [(30, 32), (200, 32), (30, 2)])
@pytest.mark.parametrize(("place", "sign"), [(-1, 1), (0, 1), (-1, -1)])
def test_a_leak_between_packed_neighbours_is_found_though_only_one_value_shows_it(
    count, batch_size, place, sign
):
    def pooled(x):
        return F.max_pool1d(sign * x[None], 3, 1, 1)[0]

    samples = [torch.zeros(5) for _ in range(count)]
    samples[20 - (place == 0)][place] = sign * 9
    with slowly("one sample at a time"):
        results = on(samples, Pack(), lambda x: pooled(x.values), batch_size=batch_size)
    assert_close(results, list(map(pooled, samples)))


def test_such_a_leak_is_found_behind_an_embedding_too():
    def pooled(words, ids):
        return F.max_pool1d(words(ids[None])[..., 0], 3, 1, 1)[0]

    words = nn.Embedding.from_pretrained(torch.tensor([[1.0], [9.0]]))
    samples = [torch.tensor([0, 0, int(i == 20)]) for i in range(30)]
    with slowly("batch mates can change"):
        results = predict(words, samples, Pack(), forward=lambda m, x: pooled(m, x.values))
    assert_close(results, [pooled(words, x) for x in samples])


def test_a_model_that_takes_only_positive_values_stays_batched():
    def forward(x):
        return F.one_hot(x.batch_index).T.float() @ x.values.log()

    samples = [1 + torch.rand(1 + i % 3) for i in range(60)]
    assert_close(on(samples, Pack(), forward), [x.log().sum() for x in samples])


def test_a_leak_that_tips_only_one_label_is_found_in_the_scores():
    def forward(net, x):
        return (net(x.sum() / x.data.shape[1]) > 0.9).tolist()

    samples = [torch.full((2 + i % 20, 1), float(i == 56)) + 0.01 for i in range(100)]
    with slowly("the scores behind"):
        labels = predict(NOTHING, samples, Pad(), forward=forward)
    assert labels == [[i == 56] for i in range(100)]


def test_ids_that_are_filled_up_after_an_early_end_are_not_returned():
    def generate(x):
        rows = [torch.arange(1, 1 + steps) for steps in x.tolist()]
        return pad_sequence(rows, batch_first=True)

    steps = [2 if i == 40 else 6 for i in range(100)]
    with slowly("one sample at a time"):
        assert list(map(len, on(steps, Stack(), generate))) == steps


def test_a_right_model_stays_batched():
    net, calls = nn.Embedding(9, 4), []
    samples = [torch.randint(1, 9, (1 + i % 20,)) for i in range(320)]

    def forward(net, x):
        calls.append(len(x))
        return (net(x.data) * (x.data != 0)[..., None]).sum(1).squeeze()

    assert_close(predict(net, samples, Pad(), forward=forward), [net(x).sum(0) for x in samples])
    assert calls.count(1) < 20
    assert len(calls) < 35


def test_a_model_that_needs_its_fixed_size_keeps_it_but_padding_is_never_returned():
    samples, net = [torch.rand(1), torch.rand(3)], nn.Linear(5, 2)
    expected = [net(F.pad(x, (0, 5 - len(x)))) for x in samples]
    assert_close(predict(net, samples, Pad(size=5), forward=on_data), expected)
    with pytest.raises(CollateError, match=r"output has the padded size 5.\nFix: .*with_data"):
        on(samples, Pad(size=5), lambda x: x.data @ torch.eye(5))
    assert_close(on(samples, Pad(size=5), lambda x: x.with_data(x.data @ torch.eye(5))), samples)

    too_short = [torch.rand(1, 2), torch.rand(1, 9)]
    with slowly("be split"), pytest.raises(CollateError, match="sample 0's output is padding"):
        predict(nn.Conv1d(1, 2, 3, 2), too_short, Pad(dims=-1, size=12), forward=on_data)


def test_an_empty_sample_may_borrow_its_dtype_from_its_batch():
    net, bags = nn.Embedding(5, 2), [[1, 2], [], [3]]
    results = predict(net, bags, Pack(), forward=lambda m, x: x.with_values(m(x.values)).sum())
    assert_close(results, [net.weight[bag].sum(0) for bag in bags])


def test_a_tokenizers_fixed_width_is_removed_but_no_value_of_another_field():
    def collate(samples):
        ids = Pad(9, size=4)([ids for ids, _ in samples])
        extra = torch.tensor([extra for _, extra in samples])
        return {"input_ids": ids.data, "attention_mask": ids.mask.long(), "extra": extra}

    samples = [([1, 2, 3], [1, 1, 1, 1]), ([4], [2, 2, 2, 2])]
    results = on(samples, collate, lambda batch: (batch["input_ids"], batch["extra"]))
    assert [(ids.tolist(), extra.tolist()) for ids, extra in results] == samples


def padded_by_a_tokenizer(length, **others):
    mask = [1] * length + [0] * (4 - length)
    return {"input_ids": [5 * real for real in mask], "attention_mask": mask} | others


@pytest.mark.parametrize("batch_size", [1, 32])
def test_a_field_that_is_as_wide_as_the_padded_text_and_ends_in_zeros_stays_whole(batch_size):
    def forward(batch):
        return batch["input_ids"], batch["feat"], batch["feat"].mean(1)

    def with_one_hot(samples):
        batch = Collate()([padded_by_a_tokenizer(length) for length in samples])
        return batch | {"feat": torch.eye(4)[[0] * len(samples)]}

    lengths, feat = [2, 1, 3, 4] * 5, torch.eye(4)[0]
    samples = [padded_by_a_tokenizer(length, feat=feat) for length in lengths]
    expected = [(torch.full((length,), 5), feat, torch.tensor(0.25)) for length in lengths]
    assert_close(on(samples, Collate(), forward, batch_size=batch_size), expected)
    assert_close(on(lengths, with_one_hot, forward, batch_size=batch_size), expected)


def test_a_field_is_cut_with_the_text_if_the_model_needs_that_or_the_collate_widened_it():
    def forward(batch):
        return batch["input_ids"] * batch["weights"], batch["tags"], batch["feat"]

    def collate(samples):
        tags = Pad(7, size=4)([sample.pop("tags") for sample in samples])
        return Collate()(samples) | {"tags": tags.data}

    lengths, feat = [1, 2, 3, 4] * 5, torch.eye(4)[0]
    samples = [padded_by_a_tokenizer(n, feat=feat, weights=[2] * 4, tags=[3] * n) for n in lengths]
    expected = [(torch.full((n,), 10), torch.full((n,), 3), feat) for n in lengths]
    assert_close(on(samples, collate, forward), expected)


def test_the_fix_for_a_model_that_needs_its_fixed_width_works_on_a_dict():
    def forward(batch):
        return batch["input_ids"].float() @ torch.eye(4)

    def fixed(batch):
        lengths = batch["attention_mask"].sum(1)
        return [row[:n] for row, n in zip(forward(batch), lengths, strict=True)]

    samples = [padded_by_a_tokenizer(length) for length in (2, 3)]
    with pytest.raises(CollateError, match="Fix: have forward return a list"):
        on(samples, Collate(), forward)
    assert [x.tolist() for x in on(samples, Collate(), fixed)] == [[5] * 2, [5] * 3]


# Each takes a layer and [B, L, C], and knows nothing of padding. The number is the batch dim.
STEPS = [
    lambda net, x: (net(x), 0),
    lambda net, x: (net(x).mT, 0),
    lambda net, x: (net(x).transpose(0, 1), 1),
    lambda net, x: (net(x).mean(1), 0),
    lambda net, x: (net(x).amax(1), 0),
    lambda net, x: (net(x.amax(1)), 0),
    lambda net, x: (net(x.sum(1)), 0),
    lambda net, x: (net(x.mean(1)).argmax(1), 0),
    lambda net, x: (net(x[:, -1]), 0),
    lambda net, x: (net(x[:, 0]), 0),
    lambda net, x: (net(x)[:, 1:], 0),
    lambda net, x: (net(x)[:, :2], 0),
    lambda net, x: (net(x)[:, ::2], 0),
    lambda net, x: (net(x).flatten(1), 0),
    lambda net, x: (net(x).cumsum(1), 0),
    lambda net, x: (net(x).softmax(1), 0),
    lambda net, x: (net(x) @ net(x).mT, 0),
    lambda net, x: (net(x - x.mean()), 0),
    lambda net, x: (torch.stack([net(x), -net(x)]), 1),
    lambda net, x: (F.pad(net(x), (0, 0, 0, 1)), 0),
    lambda net, x: (F.pad(net(x), (0, 0, 0, x.shape[1] % 2)), 0),
    lambda net, x: (net(x).repeat_interleave(2, 1)[:, 1:], 0),
    lambda net, x: (net(x).flip(1), 0),
    lambda net, x: (net(x).argmax(2), 0),
    lambda net, x: (net(x).argmax(1), 0),
]
QUICK = 4


@pytest.mark.parametrize("step", [*STEPS[:QUICK], *slow(*STEPS[QUICK:])], ids=range(len(STEPS)))
@given(seed=st.integers(0, 2**32))
def test_any_model_gives_what_it_gives_alone_though_all_sizes_coincide(step, seed):
    rng = random.Random(seed)
    torch.manual_seed(rng.randrange(1000))
    channels, classes, batch_size = (rng.randint(1, 4) for _ in range(3))
    lengths = [rng.randint(1, 4) for _ in range(rng.choice([1, 2, 3, 4, 30]))]
    net, samples = nn.Linear(channels, classes), [torch.randn(n, channels) for n in lengths]
    collate = rng.choice([*PADS, partial(pad_sequence, batch_first=True)])

    warnings.filterwarnings("ignore", "predict ran")
    results = predict(
        net,
        samples,
        collate,
        forward=lambda net, x: step(net, x.data)[0],
        sizes=rng.choice([None, lengths]),
        batch_size=batch_size,
    )
    alone = [step(net, x[None]) for x in samples]
    assert_close(results, [output.select(dim, 0) for output, dim in alone])


def test_lengths_that_went_to_the_device_are_named():
    def forward(gru, batch):
        return gru(pack_padded_sequence(*batch, batch_first=True, enforce_sorted=False))[1]

    def collate(samples):
        return pad_sequence(samples, True), torch.tensor(list(map(len, samples)))

    gru, samples = nn.GRU(2, 2, device="meta"), [torch.ones(2, 2), torch.ones(3, 2)]
    with pytest.raises(CollateError, match=r"lengths on meta.*\nFix: pass it lengths.cpu\(\)"):
        predict(gru, samples, collate, forward=forward)


def test_the_checks_compile_nothing():
    graphs, net = [], nn.Linear(2, 2)
    compiled = torch.compile(net, backend=lambda g, _: graphs.append(g) or g, dynamic=False)
    samples = [torch.rand(1 + i % 4, 2) for i in range(32)]
    results = predict(compiled, samples, Pad(size=4), forward=on_data, batch_size=16)
    assert_close(results, list(map(net, samples)))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": [1, 9], "budget": 4}, "sample 1 has size 9.*\nFix: raise the budget to 9"),
        ({"budget": 4}, "needs sizes"),
        ({"sizes": [1]}, "one per sample: 2"),
        ({"collate": MicroBatches(Pad(), len, budget=9)}, "inside MicroBatches"),
    ],
)
def test_batching_that_can_not_be_done_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        predict(NOTHING, [[1], [2] * 9], **{"collate": Pad()} | options)


def test_it_keeps_the_budget_and_uses_workers_and_shows_progress(capsys):
    samples, seen = [torch.full((1 + i * 5 % 7,), i) for i in range(20)], []
    collate = Collate(lambda values: Pad()(values))  # which can't be pickled

    def forward(x):
        seen.append(x.data.numel())
        return x

    options = {"sizes": map(len, samples), "budget": 14, "num_workers": 1, "progress": True}
    results = on(samples, collate, forward, **options)
    assert_close(results, samples)
    assert 7 < max(seen) <= 14
    assert all(x.untyped_storage().size() == x.nbytes for x in results)
    assert capsys.readouterr().err.endswith("predicted 20 of 20\n")


def test_it_evaluates_and_leaves_the_model_and_the_random_numbers_as_they_were():
    model = nn.Sequential(
        nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(), nn.BatchNorm1d(2).eval()
    )
    samples, modes = torch.randn(5, 2), [module.training for module in model.modules()]
    state = torch.get_rng_state()
    results = predict(model, samples, Stack())
    with pytest.raises(RuntimeError):
        predict(model, torch.ones(2, 3), Stack())
    assert torch.equal(state, torch.get_rng_state())
    assert [module.training for module in model.modules()] == modes
    assert model[1].num_batches_tracked == 0
    assert not results[0].requires_grad
    assert_close(results, list(model.eval()(samples)))


def test_another_device_gets_a_copy_of_the_model():
    def forward(model, x):
        return [model(x).device.type] * len(x)

    model = nn.Linear(2, 2)
    assert predict(model, torch.ones(2, 2), Stack(), forward=forward, device="meta") == ["meta"] * 2
    assert model.weight.is_cpu


def test_a_dict_goes_in_by_name_and_a_skipped_sample_gives_none():
    class Model(nn.Module):
        def forward(self, ids, mask, age):
            return ids * mask, ids.sum(1)

    rules = {"ids": Pad(), "age": Maybe(Stack())}
    collate = Collate(rules, skip_none=True, plain=True, masks={"ids": "mask"})
    samples = [{"ids": [1], "age": 3}, None, {"ids": [2, 3], "age": 4}, None]
    first, second = ((torch.tensor(ids), torch.tensor(sum(ids))) for ids in ([1], [2, 3]))
    assert_close(predict(Model(), samples, collate, batch_size=3), [first, None, second, None])


def test_a_dict_goes_by_name_into_a_masked_model_too():
    class Model(nn.Module):
        def forward(self, x):
            return x.mean(1)

    samples = [{"x": torch.rand(1 + i % 3)} for i in range(20)]
    results = predict(masked(Model()), samples, Collate({"x": Pad()}))
    assert_close(results, [sample["x"].mean() for sample in samples])

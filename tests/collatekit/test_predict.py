import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.testing import assert_close

from collatekit import Collate, CollateError, Maybe, MicroBatches, Pack, Pad, Stack, masked, predict

NOTHING = nn.Identity()
PADS = [Pad(), Pad(side="left"), Pad(size=4), Pad(multiple_of=2, side="left")]
LIMITS = [{}, {"batch_size": 1}, {"batch_size": 3}, {"batch_size": 4}, {"budget": 8}]


def on(samples, collate, forward, **options):
    return predict(NOTHING, samples, collate, forward=lambda _, batch: forward(batch), **options)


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
    flat = [(items.view(-1, size), total.view(size)) for items, total in results]
    assert_close(flat, [(x, x.sum(0)) for x in samples])


def test_time_major_outputs_and_a_packed_sequence_are_split_too():
    gru, samples = nn.GRU(3, 3, num_layers=3), [torch.randn(n, 3) for n in (2, 3, 1)]

    def forward(gru, x):
        packed, state = gru(pack_padded_sequence(x.data, x.lengths, True, enforce_sorted=False))
        return packed, state, gru(x.data.transpose(0, 1))[0]

    assert_close(
        predict(gru, samples, Pad(), forward=forward), [(*gru(x), gru(x)[0]) for x in samples]
    )


@pytest.mark.parametrize("batch_size", [2, 3])
def test_a_strided_output_is_refused_bare_and_exact_through_masked(batch_size):
    net = nn.Conv2d(1, 2, 3, stride=2)
    images, pad = [torch.rand(1, *size) for size in [(9, 5), (5, 9), (3, 4)]], Pad(dims=(-2, -1))
    with pytest.raises(CollateError, match=r"changes its size in dim [23].*\n.*masked\(model\)"):
        predict(net, images, pad, forward=lambda net, x: net(x.data), batch_size=batch_size)
    assert_close(predict(masked(net), images, pad, batch_size=batch_size), list(map(net, images)))


def test_a_plain_collate_serves_for_pooled_outputs_and_its_padding_is_never_returned():
    samples, collate = [torch.rand(n) for n in (3, 1, 2)], lambda x: pad_sequence(x, True)
    assert_close(on(samples, collate, lambda x: x.sum(1)), [x.sum() for x in samples])
    with pytest.raises(CollateError, match="its padding is unknown"):
        on(samples, collate, lambda x: x)


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: {"loss": x.data.sum()}, r"output\['loss'\] by sample: it has shape \[\]"),
        (lambda x: x.data.sum(0), "no dim for the samples"),
        (lambda x: (x.data, 0.5), r"output\[1\] by sample: it is a float"),
        (lambda x: Pad()([[1]]), "holds 1 samples, for a batch of 2"),
        (lambda x: x.data[x.mask], r"shape \[4\], with no dim"),
        (lambda x: x.data @ torch.eye(5), "size 5 in dim 1, which may be padding or not"),
    ],
)
def test_an_output_that_can_not_be_split_is_named(forward, message):
    with pytest.raises(CollateError, match=f"{message}.*\nFix: "):
        on([torch.ones(1), torch.ones(3)], Pad(size=5), forward)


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
    assert_close(
        predict(masked(Model()), samples, collate, batch_size=3), [first, None, second, None]
    )

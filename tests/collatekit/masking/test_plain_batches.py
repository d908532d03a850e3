"""`masks=`: plain tensors in, and plain tensors out, of the shapes that the model itself gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from collatekit import Pad, Padded, UnsupportedOperation, masked

from .helpers import Model, assert_same, images, sequences, tokens


def padded(samples, value=0, **options):
    return Pad(value, **options)(samples)


def convolving(forward, **options):
    conv = nn.Conv1d(4, 4, 3, padding=1, **options)
    return Model(lambda m, x, **rest: forward(m.conv(x.mT).mT, **rest), conv=conv)


def rows_alone(model, samples):
    return [model(x=x[None])[0] for x in samples]


@pytest.mark.filterwarnings("error:masked")  # no quiet fall back to uncompiled
@pytest.mark.parametrize("options", [{}, {"alone": ""}, {"compile": {"disable": True}}])
@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("lengths", [(5, 2, 7, 4), (3, 3), (6,)])
def test_an_output_has_the_callers_width_and_side(lengths, side, options):
    model, samples = convolving(lambda x, mask=None: x - x.mean(1, True)), sequences(lengths)
    batch = padded(samples, torch.nan, size=9, side=side)
    output = masked(model, masks={"x": "mask"}, **options)(x=batch.data, mask=batch.mask.long())
    assert type(output) is torch.Tensor
    assert not output[~batch.mask].any()
    assert_same(model, batch.with_data(output).unbind(), rows_alone(model, samples))


@pytest.mark.parametrize("size", [None, 12])
@pytest.mark.parametrize("side", ["right", "left"])
def test_an_output_of_another_length_has_the_shape_that_the_model_gives(size, side):
    model, samples = convolving(lambda x, mask=None: x, stride=2), sequences()
    batch = padded(samples, size=size, side=side)
    output = masked(model, masks={"x": "mask"})(x=batch.data, mask=batch.mask)
    assert output.shape == model(x=batch.data).shape
    together = Padded.from_lengths(output, [3, 1, 4, 2], side=side).unbind()
    assert_same(model, together, rows_alone(model, samples))


@pytest.mark.parametrize(
    "layout",
    [
        lambda x: x.transpose(0, 1),
        lambda x: x.mT,
        lambda x: x.reshape(-1, 4),
        lambda x: x.transpose(0, 1).reshape(-1, 4),
        lambda x: x.mT.flatten(1),
        lambda x: x @ x.mT,
        lambda x: x.permute(0, 2, 1).flatten(0, 1),
    ],
)
@pytest.mark.parametrize("side", ["right", "left"])
def test_an_output_keeps_the_models_layout(layout, side):
    batch = padded(sequences(), size=8, side=side)
    wrapped = masked(Model(lambda m, x, mask: layout(x * 2)), masks={"x": "mask"})
    torch.testing.assert_close(wrapped(x=batch.data, mask=batch.mask), layout(batch.data * 2))


@pytest.mark.parametrize("lengths", [(3,), (3, 3)])
def test_samples_of_one_length_keep_the_layout_or_are_refused(lengths):
    batch = padded(sequences(lengths), size=8)
    wrapped = masked(Model(lambda m, x, mask, layout: layout(x * 2)), masks={"x": "mask"})
    for layout in (lambda x: x.reshape(-1, 4), lambda x: x.transpose(0, 1), lambda x: x.flatten(1)):
        output = wrapped(x=batch.data, mask=batch.mask, layout=layout)
        torch.testing.assert_close(output, layout(batch.data * 2))
    with pytest.raises(UnsupportedOperation, match="pad only as far as the longest sample"):
        wrapped(x=batch.data, mask=batch.mask, layout=lambda x: x.mT.flatten(1))


def test_each_dim_of_an_output_follows_its_own_input():
    source, target = padded(sequences((2, 4)), side="left"), padded(sequences((3, 1)), size=5)
    model = Model(lambda m, x, y, **masks: y @ x.mT)
    wrapped = masked(model, masks={"x": "x_mask", "y": "y_mask"})
    output = wrapped(x=source.data, y=target.data, x_mask=source.mask, y_mask=target.mask)
    torch.testing.assert_close(output, target.data @ source.data.mT)


def test_images_with_a_pixel_mask():
    conv, samples = nn.Conv2d(4, 2, 3, stride=2), images()
    model = Model(lambda m, x, mask=None: m.conv(x).flatten(2), conv=conv)
    batch = padded(samples, dims=(-2, -1))
    output = masked(model, masks={"x": "mask"})(x=batch.data, mask=batch.mask)
    grids = output.view_as(conv(batch.data))
    for grid, alone in zip(grids, (conv(x) for x in samples), strict=True):
        torch.testing.assert_close(grid[:, : alone.shape[1], : alone.shape[2]], alone)


class Mean(nn.Module):
    def forward(self, x, lengths=None):
        return x.mean(1)


@pytest.mark.parametrize("kind", [torch.tensor, list])
def test_arguments_are_named_when_given_by_position(kind):
    batch = padded(sequences())
    output = masked(Mean(), masks={"x": "lengths"})(batch.data, kind([5, 2, 7, 4]))
    torch.testing.assert_close(output, batch.mean())


def test_a_mask_that_the_model_does_not_take_is_left_out():
    batch = padded(sequences())
    output = masked(Mean(), masks={"x": "real"})(batch.data, real=batch.mask)
    torch.testing.assert_close(output, batch.mean())


def test_a_model_that_uses_its_mask_and_its_lengths_gets_them():
    model = Model(lambda m, x, mask, lengths: (x * mask[..., None]).sum(1) / lengths[:, None])
    batch = padded(sequences(), side="left")
    output = masked(model, masks={"x": "mask"})(
        x=batch.data, mask=batch.mask, lengths=batch.lengths
    )
    torch.testing.assert_close(output, batch.mean())


def test_a_model_that_packs_by_its_lengths_keeps_its_time_major_output():
    def forward(m, x, lengths):
        hidden = m.conv(x).permute(2, 0, 1)  # [T, B, C]
        packed, _ = m.rnn(pack_padded_sequence(hidden, lengths, enforce_sorted=False))
        return pad_packed_sequence(packed)[0]

    model = Model(forward, conv=nn.Conv1d(4, 4, 3, padding=1), rnn=nn.GRU(4, 3, bidirectional=True))
    samples = [x.T for x in sequences()]
    batch = padded(samples, 1.0, dims=-1)
    output = masked(model, masks={"x": "lengths"})(x=batch.data, lengths=batch.lengths)
    together = Padded.from_lengths(output.transpose(0, 1), batch.lengths).unbind()
    assert_same(model, together, [model(x[None], [x.shape[1]])[:, 0] for x in samples])


def test_each_dict_has_its_own_mask():
    first, second = padded(sequences()), padded(sequences((1, 2, 3, 7)))
    model = Model(lambda m, query, text: query["x"].mean(1) - text["x"].mean(1))
    query, text = ({"x": batch.data, "mask": batch.mask} for batch in (first, second))
    output = masked(model, masks={"x": "mask"})(query, text)
    torch.testing.assert_close(output, first.mean() - second.mean())
    assert query["x"] is first.data


@pytest.mark.parametrize("source", ["mask", "lengths"])
@pytest.mark.parametrize("channels", [5, 20])
@pytest.mark.parametrize("dim", [1, 2])
def test_the_padding_shows_which_dim_is_time(source, channels, dim):
    batch = padded(sequences((5, 2, 4), channels), -1.0)
    wrapped = masked(Model(lambda m, x, **rest: x.mean(dim)), masks={"x": source})
    output = wrapped(x=batch.data.movedim(1, dim), **{source: getattr(batch, source)})
    torch.testing.assert_close(output, batch.mean())


def test_padding_that_is_a_pad_tokens_features_shows_the_dim_too():
    ids = padded([torch.tensor([1, 2, 1, 2, 1]), torch.tensor([2, 1, 1])])
    one_hot = F.one_hot(ids.data, 8).double()  # whose last features are all 0, like padding
    output = masked(Mean(), masks={"x": "lengths"})(one_hot, ids.lengths)
    torch.testing.assert_close(output, ids.with_data(one_hot).mean())


def test_a_dim_that_nothing_shows_is_refused():
    wrapped = masked(Mean(), masks={"x": "lengths"})
    with pytest.raises(UnsupportedOperation, match=r"could be \[1\] or \[2\]"):
        wrapped(torch.randn(2, 5, 5), [5, 2])


def test_lengths_with_padding_on_the_left_are_refused():
    batch = padded(sequences(), side="left")
    with pytest.raises(UnsupportedOperation, match="seems to be on the left"):
        masked(Mean(), masks={"x": "lengths"})(batch.data, batch.lengths)


@pytest.mark.parametrize("side", ["right", "left"])
def test_a_pad_value_inside_a_sample_is_no_padding(side):
    samples = [torch.tensor([1.0, -1, 2, 4]), torch.tensor([3.0, 5])]
    output = masked(Mean(), masks={"x": -1})(padded(samples, -1.0, side=side).data)
    assert output.tolist() == [1.5, 4]


def test_a_start_token_that_is_the_pad_value_is_not_cut_off():
    model, source = Model(lambda m, y, x=None, mask=None: y.mean(1)), padded(sequences((4, 2)))
    targets = torch.tensor([[0.0, 3, 6], [0, 1, 2]])
    wrapped = masked(model, masks={"x": "mask", "y": 0})
    assert wrapped(y=targets, x=source.data, mask=source.mask).tolist() == [3, 1]
    with pytest.raises(UnsupportedOperation, match="could be padding or a start token"):
        masked(model, masks={"y": 0})(y=targets)


def test_one_sample_needs_no_mask_and_a_batch_does():
    wrapped, x = masked(Mean(), masks={"x": "mask"}), torch.randn(2, 3, 4)
    torch.testing.assert_close(wrapped(x[:1]), x[:1].mean(1))
    with pytest.raises(UnsupportedOperation, match=r'the call has no "mask". It has "x"'):
        wrapped(x)


def test_a_call_with_a_padded_gives_a_padded():
    batch = padded(sequences())
    output = masked(nn.Identity(), masks={"input": "mask"})(batch)
    torch.testing.assert_close(output.unbind(), batch.unbind())


def test_a_padded_argument_that_is_not_named_is_refused_with_its_entry():
    model = Model(lambda m, x, weights, mask: x.mean(1) * weights.mean(1, True))
    batch, weights = padded(sequences()), padded([x.double() for x in tokens()])
    call = {"x": batch.data, "weights": weights.data, "mask": batch.mask}
    with pytest.raises(UnsupportedOperation, match=r'masks={"x": "mask", "weights": "mask"}'):
        masked(model, masks={"x": "mask"})(**call)
    for source in ("mask", "x"):
        output = masked(model, masks={"x": "mask", "weights": source})(**call)
        torch.testing.assert_close(output, batch.mean() * weights.mean()[:, None])


def test_an_argument_that_has_the_padded_shape_by_chance_is_left_alone():
    model, extra = Model(lambda m, x, extra, mask: x.mean(1) + extra), torch.randn(2, 4)
    usual, by_chance = padded(sequences((6, 2))), padded(sequences((4, 2)))
    told, seen = (masked(model, masks={"x": "mask"} | more) for more in ({"extra": None}, {}))
    for wrapped, batch in [(told, by_chance), (seen, usual), (seen, by_chance)]:
        output = wrapped(x=batch.data, extra=extra, mask=batch.mask)
        torch.testing.assert_close(output, batch.mean() + extra)


def tagger():
    def loss(m, ids, labels, mask=None):
        hidden = m.embedding(ids)
        return F.cross_entropy((hidden - hidden.mean(1, True)).mT, labels)

    return Model(loss, embedding=nn.Embedding(30, 30))


def test_labels_that_ignore_their_last_token_are_told_to_name_the_mask():
    model, ids = tagger(), tokens()
    labels = [F.pad(x[:-1], (0, 1), value=-100) for x in ids]
    call = {"ids": padded(ids).data, "labels": padded(labels, -100).data, "mask": padded(ids).mask}
    with pytest.raises(UnsupportedOperation, match=r'use masks={"ids": "mask", "labels": "mask"}'):
        masked(model, masks={"ids": "mask", "labels": -100})(**call)
    total = sum(model(x[None], y[None]) * (len(x) - 1) for x, y in zip(ids, labels, strict=True))
    assert_same(
        model, [masked(model, masks={"ids": "mask", "labels": "mask"})(**call)], [total / 14]
    )


def test_labels_that_ignore_a_prompt_are_not_taken_for_padded_on_the_left():
    model, ids = tagger(), torch.tensor([[5, 6, 7], [8, 9, 4]])
    labels = torch.tensor([[-100, 6, 7], [-100, -100, 4]])
    wrapped = masked(model, masks={"ids": "mask", "labels": -100})
    assert_same(model, [wrapped(ids=ids, labels=labels, mask=ids > 0)], [model(ids, labels)])


def test_the_advised_alone_keeps_the_masks():
    model, batch = Model(lambda m, x, mask: x.sum(1) / int(x.size(1))), padded(sequences())
    with pytest.raises(UnsupportedOperation, match=r'model, masks={"x": "mask"}, alone=""\)'):
        masked(model, masks={"x": "mask"})(x=batch.data, mask=batch.mask)
    output = masked(model, masks={"x": "mask"}, alone="")(x=batch.data, mask=batch.mask)
    torch.testing.assert_close(output, batch.mean())


MASK = torch.tensor([[1, 1, 1], [1, 0, 0]])


@pytest.mark.parametrize(
    ("masks", "mask", "message"),
    [
        ({"inputs": "mask"}, MASK, 'no input that is named in masks=.*. It has "x", "y"'),
        ({"inputs": "mask", "y": -100}, MASK, "no input that is named"),
        ({"inputs": "mask", "y": "y_mask"}, MASK, 'has "mask", but no argument that it goes with'),
        ({"x": "mask"}, 1 - MASK, "sample 0 is empty.\n.*1 or True on real positions"),
        (
            {"x": "mask"},
            torch.tensor([[1, 1, 1], [1, 0, 1]]),
            'for "x", with masks={"x": "mask"}: .* a hole',
        ),
        ({"x": "mask"}, MASK[:, :2], r"the mask is \[2, 2\], and the data is \[2, 3, 4\]"),
        ({"x": "mask"}, torch.tensor([9, 1]), "sample 0 has the length 9"),
        ({"x": 0}, MASK, "a pad value can't show which dim"),
    ],
)
def test_a_call_that_does_not_fit_the_masks_is_refused(masks, mask, message):
    wrapped = masked(Model(lambda m, x, **rest: x.mean(1)), masks=masks)
    with pytest.raises(UnsupportedOperation, match=message):
        wrapped(x=torch.randn(2, 3, 4), y=torch.ones(2, 6), mask=mask, y_mask=torch.ones(2, 6))


@pytest.mark.parametrize(
    "masks", ["mask", {}, {"x": MASK}, {0: "mask"}, {"x": "x"}, {"x": "y", "y": None}]
)
def test_masks_that_name_no_mask_are_refused_at_once(masks):
    with pytest.raises(ValueError, match=r'Fix: .*masks={"input_ids": "attention_mask"'):
        masked(Mean(), masks=masks)

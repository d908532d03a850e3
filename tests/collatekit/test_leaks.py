"""Small models with one operation each, as published models use it, and the call that is blamed."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

from collatekit import Pad, masked
from collatekit.leaks import Cause, Recorder, describe, find_leaks
from collatekit.leaks.precision import wake

SHORT, LONG = torch.arange(1, 6), torch.arange(7, 20)


class Model(nn.Module):
    """Token ids to [B, 3]. `middle` takes the model, [B, L, 8] and the mask, and gives [B, 8]."""

    def __init__(self, middle, **layers):
        super().__init__()
        self.middle = middle
        self.embedding, self.head = nn.Embedding(20, 8), nn.Linear(8, 3)
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, ids, *rest):
        return self.head(self.middle(self, self.embedding(ids), ids != 0, *rest))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def padded(samples):
    return (pad_sequence(samples, batch_first=True),)


def leaks_of(model, loss=None, collate=padded, short=SHORT, long=LONG):
    traces = []
    for samples, share in ([short, short], 0.5), ([long, long], 0.5), ([short, long], 1):
        batch = collate(samples)
        recorder = Recorder(traces, is_mixed=share == 1)
        with recorder.recording():
            output = model(*batch)
            result = loss(output, *batch) if loss else output.square().mean()
            traces.append(recorder.finish(result, len(samples), share))
    return find_leaks(traces[:2], traces[2])


def advice(leak):
    return " ".join(describe(leak))


def change_beside_the_long_sample(model):
    with torch.no_grad():
        alone, batched = model(SHORT[None])[0], model(*padded([SHORT, LONG]))[0]
    return float((batched - alone).abs().max() / alone.abs().max())


def masked_mean(x, mask):
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def plain_mean(model, x, mask):
    return x.mean(1)


def test_a_right_model_has_no_leak():
    assert leaks_of(Model(lambda model, x, mask: masked_mean(x, mask))) == []


def test_the_size_is_that_of_the_sample_alone():
    model = Model(plain_mean)
    (leak,) = leaks_of(model)
    assert leak.call.name == "mean"
    assert leak.size == pytest.approx(change_beside_the_long_sample(model), rel=1e-4)


def test_waking_a_zero_bias_keeps_the_size_of_a_leak():
    model = Model(plain_mean)
    nn.init.zeros_(model.head.bias)
    expected = change_beside_the_long_sample(model)
    wake(model.parameters())
    assert leaks_of(model)[0].size == pytest.approx(expected, rel=0.1)


def test_a_leak_that_later_layers_damp_is_still_found():
    model = Model(lambda model, x, mask: masked_mean(x, mask) + 1e-6 * x.mean(1))
    assert [leak.call.name for leak in leaks_of(model)] == ["mean"]


def test_a_max_that_padding_wins_is_named_before_one_that_it_could_win():
    def two_maxima(model, x, mask):
        losing = x.masked_fill(~mask[..., None], float(x[mask].detach().min()) + 1e-3).amax(1)
        return losing + x.masked_fill(~mask[..., None], 9).amax(1)

    (leak,) = leaks_of(Model(two_maxima))
    assert leak.cause is Cause.PADDING
    assert "9).amax(1)" in advice(leak)


@pytest.mark.parametrize("length", range(5, 12))
def test_lengths_may_be_shares_of_the_longest(length):
    def with_shares(samples):
        lengths = torch.tensor([len(sample) for sample in samples])
        return *padded(samples), lengths / lengths.max()

    def pool(model, x, _, shares):
        lengths = (shares * x.shape[1]).int()
        return masked_mean(x, torch.arange(x.shape[1]) < lengths[:, None])

    assert leaks_of(Model(pool), collate=with_shares, short=LONG[:length]) == []


@pytest.mark.parametrize("stops", [False, True])
def test_a_loop_that_runs_through_the_padding(stops):
    def step_by_step(model, x, mask):
        state = None
        for t in range(x.shape[1]):
            new = model.cell(x[:, t], state)
            state = torch.where(mask[:, t, None], new, state) if stops and t else new
        return state

    leaks = leaks_of(Model(step_by_step, cell=nn.GRUCell(8, 8)))
    expected = [] if stops else [(Cause.LOOP, "cell")]
    assert [(leak.cause, leak.call.place.module) for leak in leaks] == expected


def test_a_flip_that_puts_the_padding_first_is_named():
    def backwards(model, x, mask):
        flipped = x.flip(1)
        return masked_mean(model.rnn(flipped)[0].flip(1), mask)

    (leak,) = leaks_of(Model(backwards, rnn=nn.GRU(8, 8, batch_first=True)))
    assert leak.call.name == "gru"
    assert "flipped = x.flip(1)" in advice(leak)


@pytest.mark.parametrize("leaks", [False, True])
def test_a_kernel_without_float64_runs_in_float32(leaks):
    def experts(model, x, mask):
        rows, weights = x.flatten(0, 1), model.expert.weight[None]
        offsets = torch.histc(rows[:, 0].detach(), bins=1).int()  # which counts the whole batch
        x = torch._grouped_mm(rows, weights.mT, offsets).view_as(x)
        return x.mean(1) if leaks else masked_mean(x, mask)

    found = leaks_of(Model(experts, expert=nn.Linear(8, 8)))
    assert [leak.call.name for leak in found] == (["mean"] if leaks else [])


def test_an_embedding_bag_is_advised_a_padding_idx():
    (leak,) = leaks_of(nn.EmbeddingBag(20, 8))
    assert "padding_idx" in advice(leak)
    assert leaks_of(nn.EmbeddingBag(20, 8, padding_idx=0)) == []


@pytest.mark.parametrize("shifts", [False, True])
def test_the_edges_of_batched_graphs_need_offsets(shifts):
    def graphs(samples):
        starts = [0, len(samples[0]) if shifts else 0]
        edges = [torch.arange(len(s)).flip(0) + at for s, at in zip(samples, starts, strict=True)]
        return torch.cat(samples), torch.cat(edges)

    leaks = leaks_of(Model(lambda model, x, _, edges: x * x[edges]), collate=graphs)
    assert ["rows that come before it" in advice(leak) for leak in leaks] == [True] * (not shifts)


def test_padded_labels_are_blamed_on_the_loss_and_not_on_an_earlier_test_for_them():
    def next_token(model, x, _, labels):
        return x + model.embedding(labels.masked_fill(labels == -100, 0))

    def loss(logits, ids, labels):
        return F.cross_entropy(logits.mT, labels)

    def with_labels(samples):
        return *padded(samples), *padded([1 + sample % 2 for sample in samples])

    (leak,) = leaks_of(Model(next_token), loss, with_labels)
    assert leak.in_loss
    assert "padded with 0, and ignore_index is -100" in advice(leak)


def test_a_write_through_a_view_is_followed():
    def row_by_row(model, x, mask):
        pooled = torch.zeros(len(x), 8)
        for row, sample in enumerate(x):
            pooled[row][:] = sample.mean(0)
        return pooled

    assert [leak.call.name for leak in leaks_of(Model(row_by_row))] == ["mean"]


def test_a_mate_with_the_same_result_does_not_hide_a_leak():
    def centred(model, x, mask):  # which is zero for every sample alone
        return masked_mean(F.instance_norm(x.mT).mT, mask)

    model = Model(centred)
    (leak,) = leaks_of(model)
    assert leak.call.name == "instance_norm"
    assert leak.size == pytest.approx(change_beside_the_long_sample(model), rel=1e-4)


def test_distances_between_the_samples_are_by_design():
    model = Model(lambda model, x, mask: masked_mean(x, mask))
    (leak,) = leaks_of(model, lambda output, ids: torch.cdist(output, output).mean())
    assert leak.cause is Cause.BY_DESIGN


@pytest.mark.parametrize("is_inverted", [False, True])
def test_an_inverted_attention_mask(is_inverted):
    def encode(model, x, mask):
        return masked_mean(model.layer(x, src_key_padding_mask=mask == is_inverted), mask)

    leaks = leaks_of(Model(encode, layer=nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)))
    assert [leak.cause for leak in leaks] == [Cause.INVERTED_MASK] * is_inverted


def test_a_loss_over_the_positions_is_advised_to_mask_its_logits():
    def start_of_answer(logits, ids):
        return F.cross_entropy(logits[..., 0], torch.tensor([1, 1]))

    (leak,) = leaks_of(Model(lambda model, x, mask: x), start_of_answer)
    assert (leak.cause, leak.in_loss) == (Cause.PADDED_CLASSES, True)


def test_a_mean_inside_the_model_is_not_taken_for_a_loss():
    (leak,) = leaks_of(Model(lambda model, x, mask: masked_mean(x - x.mean(), mask)))
    assert (leak.call.name, leak.in_loss) == ("mean", False)


def test_a_leak_in_the_last_of_many_positions_is_found():
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Conv1d(1, 1, 3, padding=1))

    def waves(samples):
        return (pad_sequence(samples, batch_first=True)[:, None],)

    def loss(output, batch):
        return output[batch != 0].square().sum()

    (leak,) = leaks_of(model, loss, waves, torch.rand(200_000) + 1, torch.rand(200_100) + 1)
    assert (leak.call.name, leak.call.place.module) == ("conv1d", "1")


def test_a_margin_that_depends_on_the_padded_length_is_named():
    def strided(model, x, mask):
        x = F.pad((x * mask[..., None]).mT, (x.shape[1] % 3, 3))
        return model.convolution(x)[..., 0]

    (leak,) = leaks_of(Model(strided, convolution=nn.Conv1d(8, 8, 3, stride=3)))
    assert leak.moved_by.name == "pad"


def test_a_first_token_that_is_predicted_from_left_padding():
    def on_the_left(samples):
        return (pad_sequence(samples, batch_first=True, padding_side="left"),)

    def loss(logits, ids):
        labels = (ids % 3).masked_fill(ids == 0, -100)
        return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])

    (leak,) = leaks_of(Model(lambda model, x, mask: x), loss, on_the_left)
    assert "first token" in advice(leak)


class PackedBatchNorm(nn.BatchNorm1d):
    def forward(self, x, mask):
        is_real = torch.arange(x.shape[1]) < mask.sum(1, keepdim=True)
        normed = torch.zeros_like(x)
        normed[is_real] = super().forward(x[is_real])
        return normed


class HandWrittenBatchNorm(nn.Module):
    def forward(self, x, mask):
        mask = mask[..., None]
        mean = (x * mask).sum((0, 1)) / mask.sum()
        variance = ((x - mean) * mask).square().sum((0, 1)) / mask.sum()
        return (x - mean) / variance.sqrt()


@pytest.mark.parametrize("norm", [PackedBatchNorm(8), HandWrittenBatchNorm()])
@pytest.mark.parametrize("has_mask", [True, False])
def test_a_batch_norm_that_takes_a_mask(norm, has_mask):
    def normed(model, x, mask):
        return masked_mean(model.norm(x, mask if has_mask else torch.ones_like(mask)), mask)

    leaks = leaks_of(Model(normed, norm=norm))
    assert [leak.cause for leak in leaks] == ([] if has_mask else [Cause.STATISTICS])


def neighbours(model, x, mask):
    points = x.masked_fill(~mask[..., None], 0)  # so the padding lies in the middle
    nearest = torch.cdist(points, points).topk(3, largest=False).indices
    return masked_mean(points[torch.arange(len(x))[:, None, None], nearest].mean(2), mask)


def best_position(model, x, mask):
    return x[torch.arange(len(x)), x[..., 0].masked_fill(~mask, 9).argmax(1)]


@pytest.mark.parametrize(("middle", "name"), [(neighbours, "topk"), (best_position, "argmax")])
def test_indices_that_point_to_padding_are_blamed_where_they_are_chosen(middle, name):
    assert [leak.call.name for leak in leaks_of(Model(middle))] == [name]


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("name", ["amin", "argmin"])
def test_padding_that_could_win_a_min(name, is_masked):
    def smallest(model, x, mask):
        just_losing = float(x[mask][:, 0].detach().max()) - 1e-3
        scores = x[..., 0].masked_fill(~mask, 1e9 if is_masked else just_losing)
        if name == "amin":
            return scores.amin(1, keepdim=True) * x[:, 0]
        return x[torch.arange(len(x)), scores.argmin(1)]

    leaks = leaks_of(Model(smallest))
    assert [leak.cause for leak in leaks] == ([] if is_masked else [Cause.COULD_WIN])
    assert all("finfo(x.dtype).max" in advice(leak) for leak in leaks)


def test_a_max_over_features_may_run_on_after_a_sample_has_ended():
    def maxout(model, x, mask):
        steps = [x[:, t].unflatten(1, (4, 2)).amax(2).repeat(1, 2) for t in range(x.shape[1])]
        return masked_mean(torch.stack(steps, 1), mask)

    assert leaks_of(Model(maxout)) == []


def channels_first_by_view(model, x, mask):
    x = (x * mask[..., None]).view(len(x), 8, -1).relu()
    return masked_mean(model.convolution(x).mT, mask)


def directions_joined_by_view(model, x, mask):
    packed = pack_padded_sequence(x, mask.sum(1), batch_first=True, enforce_sorted=False)
    return model.rnn(packed)[1].view(len(x), 8)


@pytest.mark.parametrize("middle", [channels_first_by_view, directions_joined_by_view])
def test_a_view_that_should_be_a_transpose_is_named(middle):
    rnn = nn.GRU(8, 4, bidirectional=True)
    (leak,) = leaks_of(Model(middle, convolution=nn.Conv1d(8, 8, 1), rnn=rnn))
    assert ".view(len(x), 8" in describe(leak)[-1]


def test_a_product_with_the_inverse_of_the_padded_length():
    def scaled(model, x, mask):
        return (x * mask[..., None]).sum(1) * (1 / x.shape[1])

    (leak,) = leaks_of(Model(scaled))
    assert "each sample's own length" in advice(leak)


def test_positions_that_run_on_are_not_taken_for_a_pad_id():
    def with_positions(model, x, mask):
        return (x + model.positions(torch.ones_like(mask).cumsum(1))).mean(1)

    (leak,) = leaks_of(Model(with_positions, positions=nn.Embedding(20, 8, padding_idx=0)))
    assert leak.wrong_pad_id is None


LOSSES = {  # of the losses and the mask, [B, L], with the call that is to blame
    "a ratio of means": (lambda x, mask: (x * mask).mean() / mask.mean(), None),
    "a mask with a mean of 1": (lambda x, mask: (x * mask / mask.mean()).mean(), None),
    "a mean over the batch size": (lambda x, mask: (x * mask).mean() / len(x), "mean"),
    "a ratio that forgets a mask": (lambda x, mask: x.mean() / mask.mean(), "mean"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_padded_length_may_cancel_in_a_loss(name):
    reduce, blamed = LOSSES[name]

    def loss(logits, ids):
        return reduce(logits.square().sum(2), (ids % 3 > 0).float())

    leaks = leaks_of(Model(lambda model, x, mask: x), loss)
    assert [leak.call.name for leak in leaks] == ([blamed] if blamed else [])


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("statistic", ["mean", "std"])
def test_rewards_that_are_standardised_with_their_padding(statistic, is_masked):
    def loss(logits, ids):
        rewards = ids.float().sqrt()
        counted = rewards[ids != 0] if is_masked else rewards
        advantages = rewards - counted.mean() if statistic == "mean" else rewards / counted.std()
        return (advantages * logits[..., 0])[ids != 0].mean()

    leaks = leaks_of(Model(lambda model, x, mask: x), loss)
    assert [leak.call.name for leak in leaks] == ([] if is_masked else [statistic])


def test_padded_targets_behind_a_max_are_blamed_on_the_loss():
    def with_context(model, x, mask):
        return x + x.masked_fill(~mask[..., None], 9).max(1, keepdim=True).values

    leaks = leaks_of(Model(with_context), lambda logits, ids: F.cross_entropy(logits.mT, ids % 3))
    assert [leak.call.name for leak in leaks] == ["max", "cross_entropy"]


@pytest.mark.parametrize("by_name", [False, True])
def test_a_masked_model_is_widened_to_float64_and_back(by_name):
    batch = Pad(dims=1)([torch.rand(3, 5), torch.rand(3, 8)])
    model = masked(nn.Sequential(nn.Conv1d(3, 4, 3), nn.AdaptiveAvgPool1d(1)))
    with Recorder().recording():
        output = model(input=batch) if by_name else model(batch)
    assert output.dtype == torch.float64
    assert model(batch).dtype == torch.float32


def contrastive(embeddings):
    unit = F.normalize(embeddings, dim=1)
    return F.cross_entropy(unit @ unit.T / 0.1, torch.arange(len(unit)))


def faults(leaks):
    return [leak.call.name for leak in leaks if leak.is_fault]


@pytest.mark.parametrize("loss", [contrastive, lambda output: (output - 99).relu().mean()])
def test_a_loss_that_is_blind_on_copies_does_not_hide_a_leak_in_the_model(loss):
    assert faults(leaks_of(Model(plain_mean), lambda output, ids: loss(output))) == ["mean"]


@pytest.mark.parametrize("is_masked", [False, True])
def test_pooling_between_the_model_and_a_contrastive_loss(is_masked):
    def loss(output, ids):
        return contrastive(masked_mean(output, ids != 0) if is_masked else output.mean(1))

    leaks = leaks_of(Model(lambda model, x, mask: x), loss)
    assert faults(leaks) == ([] if is_masked else ["mean"])


@pytest.mark.parametrize("pad_label", [0, -100])
def test_each_term_of_a_loss_is_judged(pad_label):
    def loss(logits, ids):
        crossing = contrastive(masked_mean(logits, ids != 0))
        return crossing + F.cross_entropy(logits.mT, (ids % 3).masked_fill(ids == 0, pad_label))

    leaks = leaks_of(Model(lambda model, x, mask: x), loss)
    expected = [Cause.BY_DESIGN, Cause.PADDING] if pad_label == 0 else [Cause.BY_DESIGN]
    assert [leak.cause for leak in leaks] == expected


@pytest.mark.parametrize("compares_in_torch", [False, True])
def test_word_dropout_from_numpy_is_not_blamed(compares_in_torch):
    def dropping(model, x, mask):
        draws = np.random.default_rng(0).random(mask.shape)
        kept = torch.from_numpy(draws) > 0.3 if compares_in_torch else torch.from_numpy(draws > 0.3)
        return masked_mean(x * kept[..., None], mask)

    (leak,) = leaks_of(Model(dropping))
    assert leak.cause is Cause.UNKNOWN
    assert "looks random" in advice(leak)


def mixup(x):
    return 0.7 * x + 0.3 * x.flip(0)


BLENDS = {
    "after pooling": (lambda model, x, mask: mixup(masked_mean(x, mask)), Cause.BY_DESIGN),
    "before pooling": (lambda model, x, mask: mixup(x).mean(1), Cause.UNKNOWN),
    "a flip of the wrong dim": (lambda model, x, mask: (x + x.flip(0))[:, 0], Cause.MATES),
}


@pytest.mark.parametrize("name", BLENDS)
def test_mixup_is_by_design_and_passes_only_if_it_can_hide_no_leak(name):
    middle, cause = BLENDS[name]
    assert [leak.cause for leak in leaks_of(Model(middle))] == [cause]


@pytest.mark.parametrize("is_masked", [False, True])
def test_padding_that_could_win_a_min_that_keeps_another_length(is_masked):
    def chamfer(model, x, mask):
        distances = torch.cdist(x, x + 0.01)  # so each point is nearest to itself
        if is_masked:
            distances = distances.masked_fill(~mask[:, None], torch.inf)
        return masked_mean(distances.min(2, keepdim=True).values * x, mask)

    leaks = leaks_of(Model(chamfer))
    assert [leak.cause for leak in leaks] == ([] if is_masked else [Cause.COULD_WIN])


def test_a_mask_that_is_repeated_in_the_wrong_order_is_not_blamed_on_batch_first():
    def attend(model, x, mask):
        hidden = (~mask)[:, None].expand(-1, x.shape[1], -1).repeat(2, 1, 1)
        return masked_mean(model.attention(x, x, x, attn_mask=hidden)[0], mask)

    (leak,) = leaks_of(Model(attend, attention=nn.MultiheadAttention(8, 2, batch_first=True)))
    assert "repeat_interleave" in advice(leak)
    assert "batch_first=True" not in advice(leak)


def test_a_length_that_is_off_by_one_is_not_advised_a_mask():
    def pool(model, x, mask):
        return masked_mean(x, torch.arange(x.shape[1]) <= mask.sum(1, keepdim=True))

    (leak,) = leaks_of(Model(pool))
    assert "lets padding through" in advice(leak)


def test_a_convolution_of_size_one_is_not_said_to_read_past_the_edge():
    (leak,) = leaks_of(Model(channels_first_by_view, convolution=nn.Conv1d(8, 8, 1)))
    assert "edge" not in advice(leak)


def hide_the_middle(x):  # as SpecAugment may, with a place that is drawn from the padded length
    return x.index_fill(1, torch.tensor(x.shape[1] // 4), 0)


@pytest.mark.parametrize(
    ("step", "cause"),
    [(lambda x: x - x.mean(1, keepdim=True), Cause.COLLATE), (hide_the_middle, Cause.UNKNOWN)],
)
def test_a_collate_function_that_works_on_the_padded_batch(step, cause):
    def collate(samples):
        return (step(*padded(samples)),)

    short, long = torch.randn(5, 8), torch.randn(13, 8)
    (leak,) = leaks_of(nn.Linear(8, 3), lambda y, x: y[:, :5].sum(), collate, short, long)
    assert leak.cause is cause
    assert "collate function" in advice(leak)
    assert "operation is input" not in advice(leak)

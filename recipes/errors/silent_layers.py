"""Faults that raise nothing, in which a layer reads the padding or another sample."""

import torch
import torch.nn.functional as F
from torch import nn, tensor
from torch.nn.utils.rnn import (
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
)
from torch.testing import assert_close
from torch.utils.data import default_collate

from collatekit import Pack, Pad, attention, masked

from .entry import Pair, entry


@entry(symptom="A conv net's prediction changes with the batch")
def padding_into_conv_net() -> Pair:
    """Convolutions and pooling read the padding. Zero it again after each convolution, and divide
    by the real area."""
    net = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    small, large = torch.ones(1, 2, 2), torch.ones(1, 9, 9)
    padded = torch.stack([F.pad(small, (0, 7, 0, 7)), large])
    wrong = net(padded)[0]
    mask = torch.zeros(2, 1, 9, 9)
    mask[0, :, :2, :2] = mask[1] = 1
    right = ((net[0](padded) * mask).sum((2, 3)) / mask.sum((2, 3)))[0]
    assert_close(right, net(small[None])[0])
    # With collatekit
    assert_close(masked(net)(Pad(dims=(-2, -1))([small, large]))[0], net(small[None])[0])
    return wrong, right


@entry(symptom="A mask hides the wrong pixels, when the batch size equals the channels")
def mask_broadcast() -> Pair:
    """A `[B, H, W]` mask lines up with the channels of `[B, C, H, W]`. Give it a channel dim."""
    images = [torch.ones(2, 1, 1), torch.ones(2, 1, 3)]
    padded = torch.stack([F.pad(images[0], (0, 2), value=9), images[1]])
    mask = tensor([[[True, False, False]], [[True, True, True]]])
    wrong = (padded * mask).sum((1, 2, 3))
    right = (padded * mask[:, None]).sum((1, 2, 3))
    assert right.tolist() == [2, 6]
    # With collatekit
    batch = Pad(9, dims=(-2, -1))(images)
    assert (batch.data * batch.broadcast_mask).sum((1, 2, 3)).tolist() == [2, 6]
    assert batch.sum().sum(1).tolist() == [2, 6]  # the same, with no mask to get wrong
    return wrong, right


@entry(symptom="BatchNorm's statistics are off")
def batchnorm_counts_padding() -> Pair:
    """They take in the padded steps. Normalise the real ones only."""
    samples, norm = [tensor([[1.0], [2.0], [3.0]]), tensor([[7.0]])], nn.BatchNorm1d(1)
    wrong = norm(pad_sequence(samples, batch_first=True).mT)[1, 0, 0]
    right = norm(torch.cat(samples))[3, 0]
    steps = tensor([1.0, 2.0, 3.0, 7.0])
    assert_close(right, (7 - steps.mean()) / steps.std(correction=0))
    # With collatekit
    packed = Pad()(samples).to_packed()
    padded = packed.with_values(norm(packed.values)).to_padded()
    assert_close(padded.data[1, 0], norm(torch.cat(samples))[3])
    return wrong, right


@entry(symptom="An RNN or a Transformer mixes the samples of a batch")
def missing_batch_first() -> Pair:
    """torch's RNNs, `MultiheadAttention` and Transformer layers take `[L, B, D]` unless they are
    made with `batch_first=True`. Given `[B, L, D]`, they take the batch for the sequence, and run
    from one sample into the next. The output has the shape that you expect, so nothing raises."""
    first, second, gru = torch.ones(3, 1), torch.zeros(3, 1), nn.GRU(1, 1)
    batch = default_collate([first, second])  # [B, L, D]
    wrong = gru(batch)[0][1].flatten()
    fixed = nn.GRU(1, 1, batch_first=True)
    fixed.load_state_dict(gru.state_dict())
    right = fixed(batch)[0][1].flatten()
    assert_close(right, gru(second)[0].flatten())
    return wrong, right


@entry(symptom="An RNN's last state changes with the batch")
def last_state_from_padding() -> Pair:
    """Step -1 is padding for all but the longest sample. Pack, and use the returned state."""
    long, short, lstm = torch.ones(4, 1), torch.ones(1, 1), nn.LSTM(1, 1)
    wrong = lstm(pad_sequence([long, short]))[0][-1, 1]
    _, (hidden, _) = lstm(pack_sequence([long, short], enforce_sorted=False))
    right = hidden[0, 1]
    assert_close(right, lstm(short)[0][-1])
    # With collatekit
    batch = Pad()([long, short])
    packed = pack_padded_sequence(batch.data, batch.lengths, batch_first=True, enforce_sorted=False)
    _, (hidden, _) = lstm(packed)
    assert_close(hidden[0, 1], lstm(short)[0][-1])
    return wrong, right


@entry(symptom="A bidirectional RNN's outputs change with the batch")
def bilstm_reads_padding() -> Pair:
    """The backward direction starts in the padding, and masking afterwards can't mend that."""
    long, short, lstm = torch.ones(5, 1), torch.ones(2, 1), nn.LSTM(1, 1, bidirectional=True)
    wrong = lstm(pad_sequence([long, short]))[0][0, 1]
    outputs, _ = lstm(pack_sequence([long, short], enforce_sorted=False))
    right = pad_packed_sequence(outputs)[0][0, 1]
    assert_close(right, lstm(short)[0][0])
    # With collatekit
    batch = Pad()([long, short])
    packed = pack_padded_sequence(batch.data, batch.lengths, batch_first=True, enforce_sorted=False)
    assert_close(pad_packed_sequence(lstm(packed)[0])[0][0, 1], lstm(short)[0][0])
    return wrong, right


@entry(symptom="An unpacked output is narrower than its mask")
def pack_total_length() -> Pair:
    """Unpacking pads only to the longest sequence. Give it `total_length`."""
    padded = torch.ones(2, 4, 1)  # padded to a fixed 4
    packed = pack_padded_sequence(padded, tensor([2, 1]), batch_first=True)
    wrong = pad_packed_sequence(packed, batch_first=True)[0].shape
    right = pad_packed_sequence(packed, batch_first=True, total_length=padded.shape[1])[0].shape
    assert right == (2, 4, 1)
    return wrong, right


@entry(symptom="Attention attends to the padding")
def mask_polarity() -> Pair:
    """A float mask is added to the scores, and the polarity of a bool one [varies](masks.md)."""
    samples, query = [tensor([[1.0], [3.0]]), tensor([[5.0]])], torch.zeros(2, 1, 1)
    x, real = pad_sequence(samples, batch_first=True), torch.arange(2) < tensor([[[2]], [[1]]])
    wrong = F.scaled_dot_product_attention(query, x, x, real.float()).flatten()
    right = F.scaled_dot_product_attention(query, x, x, real).flatten()
    assert right.tolist() == [2, 5]
    # With collatekit
    batch = Pad()(samples)
    means = F.scaled_dot_product_attention(query, batch.data, batch.data, batch.mask[:, None])
    assert means.flatten().tolist() == [2, 5]
    return wrong, right


@entry(symptom="Attention gives NaN")
def all_masked_attention() -> Pair:
    """An empty sample has no key to attend to. Let it see one, and zero its output."""
    x, layer = torch.ones(2, 2, 4), nn.MultiheadAttention(4, 1, batch_first=True)
    real = torch.arange(2) < tensor([[2], [0]])
    wrong = layer(x, x, x, key_padding_mask=~real)[0][1, 0]
    ignored = ~real
    ignored[:, 0] = False
    right = layer(x, x, x, key_padding_mask=ignored)[0].masked_fill(~real[..., None], 0)[1, 0]
    assert right.tolist() == [0] * 4
    return wrong, right


@entry(symptom="Left-padded prompts generate worse text")
def left_padding_positions() -> Pair:
    """The padding shifts the positions. Count them from the mask."""
    mask = tensor([[1, 1, 1], [0, 0, 1]])
    wrong = torch.arange(mask.shape[1]).expand_as(mask)
    right = (mask.cumsum(1) - 1).clamp(min=0)
    assert right[mask == 1].tolist() == [0, 1, 2, 0]
    # With collatekit
    batch = Pad(side="left")([[4, 5, 6], [7]])
    assert (batch.mask.cumsum(1) - 1).clamp(min=0).tolist() == [[0, 1, 2], [0, 0, 0]]
    return wrong, right


@entry(symptom="Packed documents see each other")
def packing_leaks() -> Pair:
    """A causal mask knows nothing of where a document ends. Make it block-diagonal."""
    documents = [tensor([1.0, 2.0, 3.0]), tensor([4.0, 5.0])]
    x, query = torch.cat(documents)[None, :, None], torch.zeros(1, 5, 1)
    wrong = F.scaled_dot_product_attention(query, x, x, is_causal=True).flatten()
    owner = torch.repeat_interleave(tensor([len(document) for document in documents]))
    right = F.scaled_dot_product_attention(query, x, x, (owner[:, None] == owner).tril()).flatten()
    assert_close(right, tensor([1, 1.5, 2, 4, 4.5]))
    # With collatekit
    values = Pack()([document.view(-1, 1, 1) for document in documents])  # [N, heads, D]
    means = attention(values.with_values(torch.zeros(5, 1, 1)), values, values, causal=True)
    assert_close(means.values.flatten(), tensor([1, 1.5, 2, 4, 4.5]))
    return wrong, right

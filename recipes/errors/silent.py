"""Faults that raise nothing."""

import dataclasses
import sys
from typing import Any
from unittest import mock

import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn, tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DistributedSampler, default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from collatekit import BucketBatchSampler, Collate, Pack, Pad, masked
from collatekit.arrow import ArrowDataset

from .entry import close, entry

Pair = tuple[Any, Any]


@entry("A short sample is repeated instead of padded")
def pad_sequence_channels_first() -> Pair:
    """`pad_sequence` pads dim 0 and broadcasts the rest. Name the dim that holds the time."""
    samples = [tensor([[1, 2, 3], [4, 5, 6]]), tensor([[7], [8]])]
    wrong = pad_sequence(samples, batch_first=True)[1]
    right = Pad(dims=-1)(samples).data[1]
    assert right.tolist() == [[7, 0, 0], [8, 0, 0]]
    return wrong, right


@entry("Lists come out transposed")
def lists_transposed() -> Pair:
    """The default zips lists position by position."""
    samples = [{"tags": ["a", "b"]}, {"tags": ["c", "d"]}]
    wrong = default_collate(samples)["tags"]
    right = Collate()(samples)["tags"]
    assert right == [["a", "b"], ["c", "d"]]
    return wrong, right


@entry("A conv net's prediction changes with the batch")
def padding_into_conv_net() -> Pair:
    """Convolutions and pooling read the padding. Wrap the net in `masked`."""
    net = nn.Sequential(nn.Conv2d(1, 1, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    images = [torch.ones(1, 2, 2), torch.ones(1, 9, 9)]
    batch = Pad(dims=(-2, -1))(images)
    wrong = net(batch.data)[0]
    right = masked(net)(batch)[0]
    assert close(right, net(images[0][None]))
    return wrong, right


@entry("A mask hides the wrong pixels, when the batch size equals the channels")
def mask_broadcast() -> Pair:
    """A `[B, H, W]` mask lines up with the channels of `[B, C, H, W]`."""
    batch = Pad(9, dims=(-2, -1))([torch.ones(2, 1, 1), torch.ones(2, 1, 3)])
    wrong = (batch.data * batch.mask).sum((1, 2, 3))
    right = (batch.data * batch.broadcast_mask).sum((1, 2, 3))
    assert right.tolist() == [2, 6]
    return wrong, right


@entry("BatchNorm's statistics are off")
def batchnorm_counts_padding() -> Pair:
    """They take in the padded steps. Normalise the real ones only."""
    batch = Pad()([tensor([[1.0], [2.0], [3.0]]), tensor([[6.0]])])
    padded, packed = nn.BatchNorm1d(1, momentum=1), nn.BatchNorm1d(1, momentum=1)
    padded(batch.data.mT), packed(batch.to_packed().values)
    wrong, right = padded.running_mean, packed.running_mean
    assert right == (1 + 2 + 3 + 6) / 4
    return wrong, right


@entry("An RNN's last state changes with the batch")
def last_state_from_padding() -> Pair:
    """Step -1 is padding for all but the longest sample. Pack, and use the returned state."""
    batch, lstm = Pad()([torch.ones(4, 1), torch.ones(1, 1)]), nn.LSTM(1, 1, batch_first=True)
    wrong = lstm(batch.data)[0][1, -1]
    right = lstm(pack_padded_sequence(batch.data, batch.lengths, True))[1][0][0, 1]
    assert close(right, lstm(torch.ones(1, 1))[0])
    return wrong, right


@entry("A bidirectional RNN's outputs change with the batch")
def bilstm_reads_padding() -> Pair:
    """The backward direction starts in the padding, and masking afterwards can't mend that."""
    batch = Pad()([torch.ones(5, 1), torch.ones(2, 1)])
    lstm = nn.LSTM(1, 1, batch_first=True, bidirectional=True)
    wrong = lstm(batch.data)[0][1, 0]
    packed, _ = lstm(pack_padded_sequence(batch.data, batch.lengths, True))
    right = pad_packed_sequence(packed, True)[0][1, 0]
    assert close(right, lstm(torch.ones(2, 1))[0][0])
    return wrong, right


@entry("An unpacked output is narrower than its mask")
def pack_total_length() -> Pair:
    """Unpacking pads only to the longest sequence. Give it `total_length`."""
    batch = Pad(size=4)([torch.ones(2, 1), torch.ones(1, 1)])
    packed = pack_padded_sequence(batch.data, batch.lengths, batch_first=True)
    wrong = pad_packed_sequence(packed, True)[0].shape
    right = pad_packed_sequence(packed, True, total_length=batch.mask.shape[1])[0].shape
    assert right == (2, 4, 1)
    return wrong, right


@entry("Attention attends to the padding")
def mask_polarity() -> Pair:
    """A float mask is added to the scores, and the polarity of a bool one [varies](masks.md)."""
    batch, query = Pad()([tensor([[1.0], [3.0]]), tensor([[5.0]])]), torch.zeros(2, 1, 1)
    x, real = batch.data, batch.mask[:, None]
    wrong = F.scaled_dot_product_attention(query, x, x, real.float()).flatten()
    right = F.scaled_dot_product_attention(query, x, x, real).flatten()
    assert right.tolist() == [2, 5]
    return wrong, right


@entry("Attention gives NaN")
def all_masked_attention() -> Pair:
    """An empty sample has no key to attend to. Let it see one, and zero its output."""
    batch = Pad()([torch.ones(2, 4), torch.ones(0, 4)])
    x, attention = batch.data, nn.MultiheadAttention(4, 1, batch_first=True)
    wrong = attention(x, x, x, key_padding_mask=~batch.mask)[0][1, 0]
    ignored = ~batch.mask
    ignored[:, 0] = False
    right = (attention(x, x, x, key_padding_mask=ignored)[0] * batch.broadcast_mask)[1, 0].abs()
    assert right.tolist() == [0] * 4
    return wrong, right


@entry("Left-padded prompts generate worse text")
def left_padding_positions() -> Pair:
    """The padding shifts the positions. Count them from the mask."""
    batch = Pad(side="left")([[4, 5, 6], [7]])
    wrong = torch.arange(3).expand(2, 3)
    right = (batch.mask.cumsum(1) - 1).clamp(min=0)
    assert right[batch.mask].tolist() == [0, 1, 2, 0]
    return wrong, right


@entry("Packed documents see each other")
def packing_leaks() -> Pair:
    """A causal mask knows nothing of where a document ends. Make it block-diagonal."""
    batch = Pack()([[1.0, 2.0, 3.0], [4.0, 5.0]])
    x, query = batch.values[None, :, None], torch.zeros(1, 5, 1)
    wrong = F.scaled_dot_product_attention(query, x, x, is_causal=True).flatten()
    visible = (batch.batch_index[:, None] == batch.batch_index).tril()
    right = F.scaled_dot_product_attention(query, x, x, visible).flatten()
    assert close(right, [1, 1.5, 2, 4, 4.5])
    return wrong, right


@entry("The model never learns to stop")
def pad_equals_eos() -> Pair:
    """The pad id is also the end token, so masking by value hides every end."""
    batch = Pad(2)([[5, 6, 2], [7, 2]])
    wrong = batch.data.masked_fill(batch.data == 2, -100)
    right = batch.data.masked_fill(~batch.mask, -100)
    assert right.tolist() == [[5, 6, 2], [7, 2, -100]]
    return wrong, right


@entry("The loss is too high, and class 0 is predicted too often")
def labels_padded_with_zero() -> Pair:
    """0 is a class. Pad labels with -100, which the loss ignores."""
    logits, labels = Pad()([tensor([[0.0, 4.0]] * 3), tensor([[4.0, 0.0]])]), [[1, 1, 1], [0]]
    wrong = F.cross_entropy(logits.data.mT, Pad()(labels).data)
    right = F.cross_entropy(logits.data.mT, Pad(-100)(labels).data)
    assert close(right, 0.0181)
    return wrong, right


@entry("The loss is NaN, and the gradients are zero")
def truncation_removes_all_labels() -> Pair:
    """Truncation cut off every target, so the mean is 0 / 0. Cut the prompt instead. The doctor
    lists such samples, and `Pad(size=...)` never cuts."""
    logits, labels = torch.zeros(2, 2), tensor([-100, -100, 1])
    wrong = F.cross_entropy(logits, labels[:2])
    right = F.cross_entropy(logits, labels[-2:])
    assert close(right, tensor(2.0).log())
    return wrong, right


@entry("Gradient accumulation changes the loss")
def mean_of_means() -> Pair:
    """Pieces with different numbers of tokens get equal weight. Sum, and divide once."""
    pieces = [tensor([4.0]), tensor([1.0, 1.0, 1.0])]
    wrong = torch.stack([piece.mean() for piece in pieces]).mean()
    right = torch.stack([piece.sum() for piece in pieces]).sum() / sum(map(len, pieces))
    assert right == torch.cat(pieces).mean()
    return wrong, right


@entry("Edges lead into the wrong graph")
def graph_edge_offsets() -> Pair:
    """Node numbers are local to each graph. Shift them by the nodes that come before."""
    nodes = Pack()([torch.ones(3, 1), torch.ones(2, 1)])
    edges = Pack(dim=1)([tensor([[0], [1]]), tensor([[0, 1], [1, 0]])])
    wrong = edges.values
    right = edges.values + nodes.offsets[edges.batch_index]
    assert right.tolist() == [[0, 3, 4], [1, 4, 3]]
    return wrong, right


@entry("`pin_memory=True` pins nothing")
def pin_memory_custom_batch() -> Pair:
    """It skips a dataclass that has no `pin_memory` method. A mock counts the calls here."""

    @dataclasses.dataclass
    class Batch:
        ids: Tensor

    class Pinnable(Batch):
        def pin_memory(self) -> Batch:
            return Pinnable(self.ids.pin_memory())

    with mock.patch.object(Tensor, "pin_memory") as pinned:
        pin_memory(Batch(tensor([1])))
        wrong = pinned.call_count
        pin_memory(Pinnable(tensor([1])))
        right = pinned.call_count
    assert right == 1
    return wrong, right


@entry("Each worker's memory grows through the epoch")
def worker_copy_on_write() -> Pair:
    """Reading a Python object writes its reference count, so a forked worker ends up copying them
    all ([measured](performance.md)). Keep the data in arrays. Here: does reading write?"""
    rows = [[1000, 1001, 1002], [2000]]
    before, sample = sys.getrefcount(rows[0]), rows[0]
    wrong = sys.getrefcount(rows[0]) != before
    dataset = ArrowDataset(pa.table({"ids": rows}))
    stored = dataset.table["ids"].chunk(0).values.buffers()[1]
    content, same = stored.to_pybytes(), dataset[0]["ids"]
    right = stored.to_pybytes() != content
    assert (right, same) == (False, sample)
    return wrong, right


@entry("Distributed training hangs at the end of an epoch")
def ddp_unequal_steps() -> Pair:
    """Samples were shared out before a budget cut them into batches, so the ranks take different
    numbers of steps. Plan the batches for all ranks together."""
    sizes, ranks = [4, 1, 4, 1], (0, 1)
    wrong = [len(BucketBatchSampler(sizes[rank::2], budget=4)) for rank in ranks]
    right = [len(BucketBatchSampler(sizes, budget=4, rank=rank, world_size=2)) for rank in ranks]
    assert right == [2, 2]
    return wrong, right


@entry("Every epoch has the same order")
def sampler_epoch_frozen() -> Pair:
    """Nobody calls `set_epoch`. `BucketBatchSampler` moves on without it. Here: distinct orders in
    three epochs."""
    data: Any = range(20)
    frozen, moving = DistributedSampler[int](data, 1, 0), BucketBatchSampler(data, batch_size=2)
    wrong = len({str(list(frozen)) for _ in range(3)})
    right = len({str(list(moving)) for _ in range(3)})
    assert right == 3
    return wrong, right

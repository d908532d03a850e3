"""Faults that raise nothing."""

import dataclasses
import sys
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn, tensor
from torch.nn.utils.rnn import (
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
)
from torch.testing import assert_close
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from collatekit import BucketBatchSampler, Collate, Pack, Pad, attention, masked
from collatekit.arrow import ArrowDataset
from collatekit.hf import PackedCollator

from .entry import entry

Pair = tuple[Any, Any]


@entry("A short sample is repeated instead of padded")
def pad_sequence_channels_first() -> Pair:
    """`pad_sequence` pads dim 0 and broadcasts the rest. Here the time is in dim 1."""
    samples = [tensor([[1, 2, 3], [4, 5, 6]]), tensor([[7], [8]])]
    wrong = pad_sequence(samples, batch_first=True)[1]
    right = pad_sequence([sample.T for sample in samples], batch_first=True).mT[1]
    assert right.tolist() == [[7, 0, 0], [8, 0, 0]]
    # With collatekit
    assert Pad(dims=-1)(samples).data[1].tolist() == [[7, 0, 0], [8, 0, 0]]
    return wrong, right


@entry("Lists come out transposed")
def lists_transposed() -> Pair:
    """The default zips lists position by position. Keep them per sample, or make each a tensor."""
    samples = [{"tags": ["a", "b"]}, {"tags": ["c", "d"]}]
    wrong = default_collate(samples)["tags"]
    right = [sample["tags"] for sample in samples]
    assert right == [["a", "b"], ["c", "d"]]
    # With collatekit
    assert Collate()(samples)["tags"] == [["a", "b"], ["c", "d"]]
    return wrong, right


@entry("A conv net's prediction changes with the batch")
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


@entry("A mask hides the wrong pixels, when the batch size equals the channels")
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


@entry("BatchNorm's statistics are off")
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


@entry("An RNN's last state changes with the batch")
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


@entry("A bidirectional RNN's outputs change with the batch")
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


@entry("An unpacked output is narrower than its mask")
def pack_total_length() -> Pair:
    """Unpacking pads only to the longest sequence. Give it `total_length`."""
    padded = torch.ones(2, 4, 1)  # padded to a fixed 4
    packed = pack_padded_sequence(padded, tensor([2, 1]), batch_first=True)
    wrong = pad_packed_sequence(packed, batch_first=True)[0].shape
    right = pad_packed_sequence(packed, batch_first=True, total_length=padded.shape[1])[0].shape
    assert right == (2, 4, 1)
    return wrong, right


@entry("Attention attends to the padding")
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


@entry("Attention gives NaN")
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


@entry("Left-padded prompts generate worse text")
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


@entry("Packed documents see each other")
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


@entry("DataCollatorWithFlattening lets documents see each other", needs="transformers")
def flattening_with_cache() -> Pair:
    """Without FlashAttention, transformers finds the documents from `position_ids`, but only if
    there is no cache. A model makes one by default, in your own loop too. Pass `use_cache=False`.
    Here: does the second document get what it gets alone?"""
    from transformers import DataCollatorWithFlattening, GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_embd=12, n_layer=1)).eval()
    samples = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}]
    alone = model(tensor([[4, 5]])).logits
    batch = DataCollatorWithFlattening()(samples)
    wrong = torch.allclose(model(**batch).logits[:, 3:], alone, atol=1e-5)
    right = torch.allclose(model(**batch, use_cache=False).logits[:, 3:], alone, atol=1e-5)
    assert right
    # With collatekit
    assert_close(model(**PackedCollator(model)(samples)).logits[:, 3:], alone)
    return wrong, right


@entry("The model never learns to stop")
def pad_equals_eos() -> Pair:
    """The pad id is also the end token, so masking by value hides every end."""
    samples = [tensor([5, 6, 2]), tensor([7, 2])]
    ids = pad_sequence(samples, batch_first=True, padding_value=2)
    wrong = ids.masked_fill(ids == 2, -100)
    right = pad_sequence(samples, batch_first=True, padding_value=-100)
    assert right.tolist() == [[5, 6, 2], [7, 2, -100]]
    # With collatekit
    batch = Pad(2)(samples)  # its mask comes from the lengths
    assert batch.data.masked_fill(~batch.mask, -100).tolist() == [[5, 6, 2], [7, 2, -100]]
    return wrong, right


@entry("The loss is too high, and class 0 is predicted too often")
def labels_padded_with_zero() -> Pair:
    """0 is a class. Pad labels with -100, which the loss ignores."""
    logits, labels = (
        [tensor([[0.0, 4.0]] * 3), tensor([[4.0, 0.0]])],
        [tensor([1] * 3), tensor([0])],
    )
    padded = pad_sequence(logits, batch_first=True).mT  # [B, classes, L]
    wrong = F.cross_entropy(padded, pad_sequence(labels, batch_first=True))
    right = F.cross_entropy(padded, pad_sequence(labels, batch_first=True, padding_value=-100))
    assert_close(right, F.cross_entropy(torch.cat(logits), torch.cat(labels)))
    # With collatekit
    loss = F.cross_entropy(padded, Pad(-100)(labels).data)
    assert_close(loss, F.cross_entropy(torch.cat(logits), torch.cat(labels)))
    return wrong, right


@entry("The loss is NaN, and the gradients are zero")
def truncation_removes_all_labels() -> Pair:
    """Truncation cut off every target, so the mean is 0 / 0. Cut the prompt instead. The
    [doctor](doctor.md) lists such samples, and `Pad(size=...)` never cuts."""
    logits, labels = torch.zeros(2, 2), tensor([-100, -100, 1])
    wrong = F.cross_entropy(logits, labels[:2])
    right = F.cross_entropy(logits, labels[-2:])
    assert_close(right, tensor(2.0).log())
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
    nodes, edges = [torch.ones(3, 1), torch.ones(2, 1)], [tensor([[0], [1]]), tensor([[1], [0]])]
    wrong = torch.cat(edges, dim=1)
    starts = tensor([0] + [len(graph) for graph in nodes[:-1]]).cumsum(0)
    right = torch.cat([own + start for own, start in zip(edges, starts, strict=True)], dim=1)
    assert right.tolist() == [[0, 4], [1, 3]]
    # With collatekit
    all_nodes, all_edges = Pack()(nodes), Pack(dim=1)(edges)
    shifted = all_edges.values + all_nodes.offsets[all_edges.batch_index]
    assert shifted.tolist() == [[0, 4], [1, 3]]
    return wrong, right


@entry("`pin_memory=True` pins nothing")
def pin_memory_custom_batch() -> Pair:
    """It skips a dataclass that has no `pin_memory` method. Mocks stand in for a GPU here, and
    count the pinned tensors."""

    @dataclasses.dataclass
    class Batch:
        ids: Tensor

    def count_pinned(collate: Any) -> int:
        samples: Any = [tensor([1])]
        has_gpu = mock.patch("torch.accelerator.is_available", return_value=True)
        with has_gpu, mock.patch.object(Tensor, "pin_memory") as pin:
            list(DataLoader(samples, collate_fn=collate, pin_memory=True))
        return pin.call_count

    wrong = count_pinned(lambda samples: Batch(torch.stack(samples)))

    class Pinnable(Batch):
        def pin_memory(self) -> Batch:
            return Pinnable(self.ids.pin_memory())

    right = count_pinned(lambda samples: Pinnable(torch.stack(samples)))
    assert right == 1
    # With collatekit
    assert count_pinned(Pad()) == 2  # the data and the sizes
    return wrong, right


@entry("Each worker's memory grows through the epoch")
def worker_copy_on_write() -> Pair:
    """Reading a Python object writes its reference count, so a forked worker ends up copying them
    all ([measured](performance.md)). Keep the data in a few arrays. Here: how many stored objects
    does reading 100 samples write to?"""
    rows = [[1000 + i] * (1 + i % 3) for i in range(100)]

    def written_to(stored: Any, read: Any) -> int:
        before = np.array([sys.getrefcount(part) for part in stored])
        _samples = [read(index) for index in range(100)]
        return int((before != [sys.getrefcount(part) for part in stored]).sum())

    wrong = written_to(rows, lambda i: rows[i])
    values, offsets = np.concatenate(rows), np.cumsum([0] + [len(row) for row in rows])
    right = written_to([values, offsets], lambda i: values[offsets[i] : offsets[i + 1]])
    assert right == 1
    # With collatekit
    dataset = ArrowDataset(pa.table({"ids": rows}))  # values and offsets, in Arrow's buffers
    assert dataset[2] == {"ids": [1002, 1002, 1002]}
    return wrong, right


@entry("Distributed training hangs at the end of an epoch")
def ddp_unequal_steps() -> Pair:
    """Samples were shared out before a budget cut them into batches, so the ranks take different
    numbers of steps. Plan the batches for all ranks together, and then share those out. Here: the
    steps of two ranks."""
    sizes, ranks = [4, 1, 4, 1], (0, 1)

    def plan(indices: Any, budget: int = 4) -> list[list[int]]:
        batches: list[list[int]] = []
        for index in sorted(indices, key=lambda i: sizes[i]):
            if not batches or (len(batches[-1]) + 1) * sizes[index] > budget:
                batches.append([])
            batches[-1].append(index)
        return batches

    wrong = [len(plan(range(rank, 4, 2))) for rank in ranks]
    batches = plan(range(4))
    while len(batches) % len(ranks):  # split the largest until they go round evenly
        batches.append([max(batches, key=len).pop()])
    right = [len(batches[rank :: len(ranks)]) for rank in ranks]
    assert right == [2, 2]
    # With collatekit
    samplers = [BucketBatchSampler(sizes, budget=4, rank=rank, world_size=2) for rank in ranks]
    assert [len(sampler) for sampler in samplers] == [2, 2]
    return wrong, right


@entry("Every epoch has the same order")
def sampler_epoch_frozen() -> Pair:
    """Nobody calls `set_epoch`. `BucketBatchSampler` moves on without it. Here: distinct orders in
    three epochs."""
    data: Any = range(20)
    sampler: Any = DistributedSampler(data, num_replicas=1, rank=0)
    wrong = len({tuple(sampler) for _ in range(3)})
    orders = set()
    for epoch in range(3):
        sampler.set_epoch(epoch)
        orders.add(tuple(sampler))
    right = len(orders)
    assert right == 3
    # With collatekit
    buckets = BucketBatchSampler(data, batch_size=2)
    assert len({str(list(buckets)) for _ in range(3)}) == 3
    return wrong, right

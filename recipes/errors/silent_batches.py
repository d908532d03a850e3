"""Faults that raise nothing, in how batches are made and loaded."""

import dataclasses
import sys
from typing import Any
from unittest import mock

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from collatekit import BucketBatchSampler, Collate, Pack, Pad
from collatekit.arrow import ArrowDataset

from .entry import Pair, entry


@entry(symptom="A short sample is repeated instead of padded")
def pad_sequence_channels_first() -> Pair:
    """`pad_sequence` pads dim 0 and broadcasts the rest. Here the time is in dim 1."""
    samples = [tensor([[1, 2, 3], [4, 5, 6]]), tensor([[7], [8]])]
    wrong = pad_sequence(samples, batch_first=True)[1]
    right = pad_sequence([sample.T for sample in samples], batch_first=True).mT[1]
    assert right.tolist() == [[7, 0, 0], [8, 0, 0]]
    # With collatekit
    assert Pad(dims=-1)(samples).data[1].tolist() == [[7, 0, 0], [8, 0, 0]]
    return wrong, right


@entry(symptom="Lists come out transposed")
def lists_transposed() -> Pair:
    """The default zips lists position by position. Keep them per sample, or make each a tensor."""
    samples = [{"tags": ["a", "b"]}, {"tags": ["c", "d"]}]
    wrong = default_collate(samples)["tags"]
    right = [sample["tags"] for sample in samples]
    assert right == [["a", "b"], ["c", "d"]]
    # With collatekit
    assert Collate()(samples)["tags"] == [["a", "b"], ["c", "d"]]
    return wrong, right


@entry(symptom="Edges lead into the wrong graph")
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


@entry(symptom="`pin_memory=True` pins nothing")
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


@entry(symptom="Each worker's memory grows through the epoch")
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


@entry(symptom="Distributed training hangs at the end of an epoch")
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


@entry(symptom="Every epoch has the same order")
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

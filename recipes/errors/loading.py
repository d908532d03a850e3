"""Errors from a loader's workers and samplers."""

import collections
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import tensor
from torch.nn.utils.rnn import (
    pad_sequence,
)
from torch.utils.data import BatchSampler, DataLoader

from collatekit import BucketBatchSampler, Collate, Pack, Pad, to_device

from .entry import entry, fails


@entry("DataLoader timed out", needs="fork")
def local_namedtuple() -> None:
    """The batch can't be pickled: its class isn't found by name at module level. With no `timeout`,
    the loader waits for ever, and only the worker prints a `PicklingError`."""

    def read_rows() -> Any:
        Row = collections.namedtuple("Row", "x y")
        return [Row(1, 0), Row(2, 1)]

    with fails():
        list(DataLoader(read_rows(), 2, num_workers=1, timeout=1, multiprocessing_context="fork"))
    samples: Any = [row._asdict() for row in read_rows()]  # or move the class to module level
    [batch] = DataLoader(samples, 2, num_workers=1)
    assert batch["x"].tolist() == [1, 2]


@entry("local object")
def lambda_collate_spawn() -> None:
    """On Windows and macOS, workers get the collate function by pickle, as they do here. Use a
    function from module level, a `functools.partial` of one, or an object."""
    samples: Any = [tensor([1]), tensor([2])]
    spawn: dict[str, Any] = {"num_workers": 1, "multiprocessing_context": "spawn"}

    def make_collate() -> Any:
        return lambda batch: torch.stack(batch)

    with fails():
        list(DataLoader(samples, 2, collate_fn=make_collate(), **spawn))
    [batch] = DataLoader(samples, 2, collate_fn=torch.stack, **spawn)
    assert batch.tolist() == [[1], [2]]
    # With collatekit
    [batch] = DataLoader(samples, 2, collate_fn=Collate(), **spawn)
    assert batch.tolist() == [[1], [2]]


@entry("Cannot re-initialize CUDA in forked subprocess", needs="cuda")
def cuda_in_collate() -> None:
    """The collate function runs in a forked worker. Move the batch in the loop instead."""
    samples: Any = [tensor([1.0]), tensor([2.0])]
    fork: dict[str, Any] = {"num_workers": 1, "multiprocessing_context": "fork"}
    torch.ones(1, device="cuda")  # as building a model does
    with fails():
        list(DataLoader(samples, 2, collate_fn=lambda batch: torch.stack(batch).cuda(), **fork))
    [batch] = DataLoader(samples, 2, pin_memory=True, **fork)
    assert batch.to("cuda", non_blocking=True).is_cuda
    # With collatekit
    [batch] = DataLoader(samples, 2, collate_fn=Pad(), pin_memory=True, **fork)
    assert to_device(batch, "cuda", non_blocking=True).data.is_cuda


@entry("Too many open files", needs="linux")
def too_many_open_files() -> None:
    """Each tensor that leaves a worker holds a file descriptor. It can also show as a hang. Send a
    few large tensors. To provoke it on Linux, this worker lowers its own limit."""
    import resource

    def few_descriptors(_: int) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    def share_each(batch: Any) -> Any:  # what sending does, where an error can reach us
        return [[x.clone().share_memory_() for x in sample] for sample in batch]

    samples: Any = [[tensor([i]) for i in range(200)]] * 2
    fork: dict[str, Any] = {"num_workers": 1, "multiprocessing_context": "fork"}
    with fails():
        list(DataLoader(samples, 2, collate_fn=share_each, worker_init_fn=few_descriptors, **fork))

    def join(batch: Any) -> Any:
        return torch.cat([x for sample in batch for x in sample]), [len(x) for x in batch]

    [batch] = DataLoader(samples, 2, collate_fn=join, worker_init_fn=few_descriptors, **fork)
    assert (batch[0].shape, batch[1]) == ((400,), [200, 200])
    # With collatekit
    [batch] = DataLoader(samples, 2, collate_fn=Pack(), worker_init_fn=few_descriptors, **fork)
    assert batch.offsets.tolist() == [0, 200, 400]


@entry("received 0 items of ancdata", needs="linux")
def no_descriptor_left() -> None:
    """Each tensor that comes from a worker holds a file descriptor in the main process, and that
    process has none left. Either a batch has very many tensors, or the loop keeps the tensors of
    earlier batches. Send a few large tensors, and `clone()` those that you keep. You can also raise
    the limit, with `ulimit -n`.

    To provoke it on Linux, this code lowers the limit while it receives one batch."""
    import resource

    def first_batch(loader: Any) -> Any:
        batches, limits = iter(loader), resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 30, limits[1]))
        try:
            return next(batches)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)

    samples: Any = [tensor([i]) for i in range(200)]
    fork: dict[str, Any] = {"num_workers": 1, "multiprocessing_context": "fork"}
    with fails():
        first_batch(DataLoader(samples, 200, collate_fn=list, **fork))
    batch = first_batch(DataLoader(samples, 200, collate_fn=torch.cat, **fork))
    assert batch.tolist() == list(range(200))
    # With collatekit
    batch = first_batch(DataLoader(samples, 200, collate_fn=Pack(), **fork))
    assert batch.values.tolist() == list(range(200))


@entry("killed by signal: Bus error", needs="linux")
def shared_memory_runs_out() -> None:
    """Workers hand their tensors over in shared memory, which is a mapped file in `/dev/shm`. When
    there is no room behind that file, writing to it kills the worker. The traceback usually ends in
    `exited unexpectedly`, with this message above it. torch may also notice in time, and say
    `unable to allocate shared memory(shm)`.

    Containers often have little shared memory, so give yours more, as with `docker run
    --shm-size=8g`. If you can't, use fewer workers or smaller batches. Or return NumPy arrays from
    the collate function, as below: they travel through a pipe, which is slower but needs no shared
    memory.

    To provoke it on Linux without filling `/dev/shm`, this worker stacks its batch into a mapped
    temporary file that has been cut short."""
    import resource

    def stack_without_room(batch: Any) -> Any:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # leave no core dump behind
        with tempfile.TemporaryFile() as file:
            mapped = np.memmap(file, np.float32, "w+", shape=(2, 3))
            file.truncate(0)
            return torch.stack(batch, out=torch.from_numpy(mapped))

    samples: Any = [torch.zeros(3), torch.ones(3)]
    fork: dict[str, Any] = {"num_workers": 1, "multiprocessing_context": "fork"}
    with fails():
        list(DataLoader(samples, 2, collate_fn=stack_without_room, **fork))
    [arrays] = DataLoader(samples, 2, collate_fn=np.stack, **fork)
    assert torch.from_numpy(arrays).tolist() == [[0, 0, 0], [1, 1, 1]]


@entry("DefaultCPUAllocator: ... memory", "or `CUDA out of memory`, on a rare long batch", "linux")
def out_of_memory_on_a_long_batch() -> None:
    """Training runs well for hours, and then runs out of memory. One very long sample has come up,
    and its whole batch is padded to its length. Limit the padded size of a batch, and not its
    number of samples. Run the largest batch first, so that a limit which is too high fails at once.
    [`BucketBatchSampler`](sampling.md) does both.

    To provoke it on Linux without filling the machine, this worker may take only 256 MiB more than
    it starts with. The padded batch would need 512 MiB."""
    import resource

    def little_memory(_: int) -> None:
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + 256 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))

    def step(batch: Any) -> Any:  # stands in for the model
        return pad_sequence(batch).sum().item()

    samples: Any = [torch.ones(10)] * 127 + [torch.ones(2**20)]
    worker: dict[str, Any] = {"num_workers": 1, "multiprocessing_context": "fork"}
    worker |= {"worker_init_fn": little_memory, "collate_fn": step}
    with fails():
        list(DataLoader(samples, batch_size=128, **worker))
    order = sorted(range(len(samples)), key=lambda i: len(samples[i]), reverse=True)
    batches = []
    while order:
        count = max(1, 2**20 // len(samples[order[0]]))  # as many as fit beside the longest
        batches.append(order[:count])
        order = order[count:]
    assert list(DataLoader(samples, batch_sampler=batches, **worker)) == [2**20, 127 * 10]
    # With collatekit
    sampler = BucketBatchSampler([len(sample) for sample in samples], budget=2**20)
    assert list(DataLoader(samples, batch_sampler=sampler, **worker)) == [2**20, 127 * 10]


@entry(
    "batch_sampler option is mutually exclusive with batch_size, shuffle, sampler, and drop_last"
)
def batch_sampler_exclusive() -> None:
    """Those options belong to the batch sampler once there is one."""
    samples: Any = [tensor([i]) for i in range(4)]
    sampler = BatchSampler(range(4), batch_size=2, drop_last=False)
    with fails():
        DataLoader(samples, batch_sampler=sampler, batch_size=2)
    assert [len(batch) for batch in DataLoader(samples, batch_sampler=sampler)] == [2, 2]
    # With collatekit
    buckets = BucketBatchSampler([len(x) for x in samples], batch_size=2, shuffle=True)
    assert [len(batch) for batch in DataLoader(samples, batch_sampler=buckets)] == [2, 2]


@entry(
    "unsupported operand type(s) for //: 'int' and 'NoneType'",
    "or `unsupported operand type(s) for /: 'int' and 'NoneType'`",
)
def no_batch_size() -> None:
    """A loader with a `batch_sampler` has None as its `batch_size`. The number of batches is
    `len(loader)`, which also counts a smaller last batch."""
    dataset: Any = [tensor([i]) for i in range(5)]
    loader: Any = DataLoader(dataset, batch_sampler=BatchSampler(range(5), 2, drop_last=False))
    with fails():
        len(dataset) // loader.batch_size
    assert len(loader) == len(list(loader)) == 3


@entry("list indices must be integers or slices, not list")
def batch_sampler_as_sampler() -> None:
    """A batch sampler went in as `sampler=`, so each index is a whole batch. A dataset that takes
    lists, as a tensor does, gives no error, but an extra leading 1 such as `[1, 2, 1]`."""
    samples: Any = [tensor([i]) for i in range(4)]
    sampler = BatchSampler(range(4), batch_size=2, drop_last=False)
    with fails():
        list(DataLoader(samples, sampler=sampler))
    assert [batch.shape for batch in DataLoader(samples, batch_sampler=sampler)] == [(2, 1)] * 2

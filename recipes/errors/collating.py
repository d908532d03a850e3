"""Errors on the way from the dataset to the batch."""

import collections
import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from PIL import Image
from torch import tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, default_collate

from collatekit import BucketBatchSampler, Collate, Pack, Pad, Stack, to_device

from .entry import entry, fails


@entry("stack expects each tensor to be equal size")
def stack_size_mismatch() -> None:
    """The default collate only stacks. In a `collate_fn` of your own, pad the dims that vary, and
    keep the sizes so that the model can [ignore the padding](tutorial.md)."""
    samples = [torch.ones(3, 2, 4), torch.ones(3, 3, 2)]
    with fails():
        default_collate(samples)
    sizes = tensor([x.shape[1:] for x in samples])
    h, w = sizes.amax(0).tolist()
    data = torch.stack([F.pad(x, (0, w - x.shape[2], 0, h - x.shape[1])) for x in samples])
    assert (data.shape, sizes.tolist()) == ((2, 3, 3, 4), [[2, 4], [3, 2]])
    # With collatekit
    batch = Collate(Pad(dims=(-2, -1)))(samples)
    assert (batch.data.shape, batch.sizes.tolist()) == ((2, 3, 3, 4), [[2, 4], [3, 2]])


@entry("but got [1, 2, 2] at entry 0 and [3, 2, 2] at entry 1")
def gray_rgb_rgba() -> None:
    """A grey or RGBA file is among RGB ones. Convert it: padding the channels would make it red."""
    images = [Image.new("L", (2, 2), 9), Image.new("RGB", (2, 2))]
    with fails():
        default_collate([tensor(np.atleast_3d(np.array(x))).permute(2, 0, 1) for x in images])
    batch = default_collate([tensor(np.array(x.convert("RGB"))).permute(2, 0, 1) for x in images])
    assert batch[0, :, 0, 0].tolist() == [9, 9, 9]
    # With collatekit
    batch = Collate()([image.convert("RGB") for image in images])
    assert batch[0, :, 0, 0].tolist() == [9, 9, 9]


@entry("Trying to resize storage that is not resizable")
def storage_not_resizable() -> None:
    """Samples of different sizes again, as a worker reports them when the first is the larger."""
    samples: Any = [tensor([1, 2, 3]), tensor([4])]
    with fails():
        list(DataLoader(samples, batch_size=2, num_workers=1))
    [batch] = DataLoader(samples, batch_size=2, num_workers=1, collate_fn=pad_sequence)
    assert batch.T.tolist() == [[1, 2, 3], [4, 0, 0]]  # pad_sequence gives [L, B]
    # With collatekit
    [batch] = DataLoader(samples, batch_size=2, num_workers=1, collate_fn=Collate(Pad()))
    assert batch.data.tolist() == [[1, 2, 3], [4, 0, 0]]


@entry("each element in list of batch should be of equal size")
def ragged_annotation_dicts() -> None:
    """The default takes a list for a record with fixed fields. Join the items of all samples
    instead, and note how many each had."""
    samples = [{"objects": [{"cls": 3}]}, {"objects": [{"cls": 4}, {"cls": 5}]}]
    with fails():
        default_collate(samples)
    items = default_collate([item for sample in samples for item in sample["objects"]])
    counts = [len(sample["objects"]) for sample in samples]
    assert [part.tolist() for part in items["cls"].split(counts)] == [[3], [4, 5]]
    # With collatekit
    objects = Collate({"objects": Pack(Collate())})(samples)["objects"]
    assert (objects.values["cls"].tolist(), objects.offsets.tolist()) == ([3, 4, 5], [0, 1, 3])


@entry("expected sequence of length 3 at dim 2 (got 1)")
def nested_ragged() -> None:
    """Two levels are ragged. Join the outer one, and pad the inner one."""
    samples = [[[1, 2, 3], [4]], [[5, 6]]]
    with fails():
        tensor(samples)
    rows = pad_sequence([tensor(row) for sample in samples for row in sample], batch_first=True)
    counts = [len(sample) for sample in samples]
    assert (rows.tolist(), counts) == ([[1, 2, 3], [4, 0, 0], [5, 6, 0]], [2, 1])
    # With collatekit
    batch = Collate(Pack(Pad()))(samples)
    assert batch.values.data.tolist() == [[1, 2, 3], [4, 0, 0], [5, 6, 0]]


@entry("The size of tensor a (3) must match the size of tensor b (2) at non-singleton dimension 1")
def tokenizer_leading_one() -> None:
    """`pad_sequence` pads dim 0, and a tokenizer has put a batch dim of 1 there."""
    samples = [tensor([[5, 6, 7]]), tensor([[8, 9]])]
    with fails():
        pad_sequence(samples)
    batch = pad_sequence([sample.squeeze(0) for sample in samples], batch_first=True)
    assert batch.tolist() == [[5, 6, 7], [8, 9, 0]]
    # With collatekit
    padded = Pad()([sample.squeeze(0) for sample in samples])
    assert (padded.data.tolist(), padded.lengths.tolist()) == ([[5, 6, 7], [8, 9, 0]], [3, 2])


@entry("output with shape [1] doesn't match the broadcast shape [1, 4]")
def zero_boxes() -> None:
    """`tensor([])` has lost its 4. Give it back; `Pad` takes it from the batch mates."""
    samples = [tensor([]), tensor([[0.0, 0.0, 2.0, 2.0]])]
    with fails():
        pad_sequence(samples)
    boxes = pad_sequence([sample.reshape(-1, 4) for sample in samples], batch_first=True)
    assert boxes.tolist() == [[[0, 0, 0, 0]], [[0, 0, 2, 2]]]
    # With collatekit
    batch = Pad()(samples)
    assert (batch.data.shape, batch.mask.tolist()) == ((2, 1, 4), [[False], [True]])


@entry("expected Tensor as element 1 in argument 0, but got NoneType")
def none_sample() -> None:
    """`__getitem__` returned None. If the None comes first, the message is `found NoneType`. Leave
    such samples out only if that is meant: a forgotten `return` looks the same."""
    samples = [tensor([1, 2]), None, tensor([3, 4])]
    with fails():
        default_collate(samples)
    assert default_collate([x for x in samples if x is not None]).tolist() == [[1, 2], [3, 4]]
    # With collatekit
    assert Collate(skip_none=True)(samples).tolist() == [[1, 2], [3, 4]]


@entry("expected Tensor as element 0 in argument 0, but got tuple")
def stacked_tuples() -> None:
    """`torch.stack` takes tensors. Records are stacked field by field."""
    samples: Any = [(tensor([1, 2]), 0), (tensor([3, 4]), 1)]
    with fails():
        torch.stack(samples)
    inputs, labels = torch.stack([x for x, _ in samples]), tensor([y for _, y in samples])
    assert (inputs.shape, labels.tolist()) == ((2, 2), [0, 1])
    # With collatekit
    inputs, labels = Collate()(samples)
    assert (inputs.shape, labels.tolist()) == ((2, 2), [0, 1])


@entry("found <class 'PIL.Image.Image'>")
def pil_images() -> None:
    """No transform made the image a tensor. Both fixes give uint8, so scale it afterwards."""
    samples = [Image.new("RGB", (4, 2), (10, 20, 30))] * 2
    with fails():
        default_collate(samples)
    batch = default_collate([tensor(np.array(image)).permute(2, 0, 1) for image in samples])
    assert batch[0, :, 0, 0].tolist() == [10, 20, 30]
    # With collatekit
    assert Collate()(samples)[0, :, 0, 0].tolist() == [10, 20, 30]


@entry("found <class 'pathlib.")
def path_field() -> None:
    """Of all that isn't a number, the default passes only strings. Dates fail in the same way."""
    samples = [{"file": Path("a.png")}, {"file": Path("b.png")}]
    with fails():
        default_collate(samples)
    batch = default_collate([{"file": str(sample["file"])} for sample in samples])
    assert batch["file"] == ["a.png", "b.png"]
    # With collatekit
    assert Collate()(samples)["file"] == [Path("a.png"), Path("b.png")]


@entry("found <U1")
def string_arrays() -> None:
    """A NumPy array of strings can't become a tensor. Keep it in a list."""
    samples: Any = [np.array(["a", "b"]), np.array(["c", "d"])]
    with fails():
        default_collate(samples)
    [batch] = DataLoader(samples, batch_size=2, collate_fn=list)
    assert batch[1].tolist() == ["c", "d"]
    # With collatekit
    assert Collate()(samples)[1].tolist() == ["c", "d"]


@entry("found object")
def pandas_object_rows() -> None:
    """A row across columns of unlike types is an array of objects. Name the dtype."""
    table = pd.DataFrame({"size": [1.5, 2.5], "flag": [True, False]})
    samples = [table.iloc[i].to_numpy() for i in (0, 1)]
    with fails():
        default_collate(samples)
    assert default_collate([x.astype(np.float32) for x in samples]).tolist() == [[1.5, 1], [2.5, 0]]
    # With collatekit
    assert Stack(torch.float32)(samples).tolist() == [[1.5, 1], [2.5, 0]]


@entry("default_collate: batch must contain tensors, numpy arrays, numbers, dicts or lists")
def dataclass_samples() -> None:
    """The default doesn't look into a dataclass, or a pandas row. Give it dicts."""
    Item = dataclasses.make_dataclass("Item", ["ids", "label"])
    samples = [Item(tensor([1, 2]), 0), Item(tensor([3, 4]), 1)]
    with fails():
        default_collate(samples)
    assert default_collate([vars(sample) for sample in samples])["label"].tolist() == [0, 1]
    # With collatekit
    assert Collate()(samples).label.tolist() == [0, 1]


@entry("KeyError: 0")
def dataframe_as_dataset() -> None:
    """A DataFrame is indexed by column, so it is no dataset. Serve its rows."""
    table: Any = pd.DataFrame({"size": [1.5, 2.5]})
    with fails():
        list(DataLoader(table, batch_size=2))
    [batch] = DataLoader(table.to_dict("records"), batch_size=2)
    assert batch["size"].tolist() == [1.5, 2.5]


@entry("KeyError: 'weight'")
def dict_keys_differ() -> None:
    """The keys come from the first sample. In the other order, the key is dropped silently, which
    `Collate` refuses. Give every sample the key."""
    samples: list[dict[str, float]] = [{"x": 2, "weight": 0.5}, {"x": 1}]
    with fails():
        default_collate(samples)
    batch = default_collate([{"weight": 1.0} | sample for sample in samples])
    assert batch["weight"].tolist() == [0.5, 1]
    # With collatekit
    batch = Collate()([{"weight": 1.0} | sample for sample in samples])
    assert batch["weight"].tolist() == [0.5, 1]


@entry("input types can't be cast to the desired output type Long")
def mixed_dtypes() -> None:
    """A worker takes the dtype from the first sample. So does `pad_sequence`, which truncates."""
    samples: Any = [tensor([1, 2]), tensor([0.5, 1.5])]
    with fails():
        list(DataLoader(samples, batch_size=2, num_workers=1))
    floats: Any = [sample.float() for sample in samples]  # as __getitem__ should return them
    [batch] = DataLoader(floats, batch_size=2, num_workers=1)
    assert batch.tolist() == [[1, 2], [0.5, 1.5]]
    # With collatekit
    [batch] = DataLoader(samples, batch_size=2, num_workers=1, collate_fn=Collate())
    assert batch.tolist() == [[1, 2], [0.5, 1.5]]


@entry("At least one stride in the given numpy array is negative")
def negative_strides() -> None:
    """The array was flipped, as by `[::-1]` for BGR to RGB. A copy has ordinary strides."""
    samples = [np.arange(3)[::-1]] * 2
    with fails():
        default_collate(samples)
    assert default_collate([sample.copy() for sample in samples])[0].tolist() == [2, 1, 0]
    # With collatekit
    assert Collate()(samples)[0].tolist() == [2, 1, 0]


@entry("given numpy array has byte order different from the native byte order")
def byte_order() -> None:
    """The array is big-endian, as FITS files are. Convert it to a native dtype."""
    samples = [np.array([1, 2], ">f4")] * 2
    with fails():
        default_collate(samples)
    assert default_collate([sample.astype(np.float32) for sample in samples])[0].tolist() == [1, 2]
    # With collatekit
    assert Collate()(samples)[0].tolist() == [1, 2]


@entry("Batches of sparse tensors are not currently supported")
def sparse_tensors() -> None:
    """The default refuses sparse tensors. Those of one shape stack, and stay sparse."""
    samples = [torch.eye(2).to_sparse()] * 3
    with fails():
        default_collate(samples)
    batch = torch.stack(samples)
    assert (batch.is_sparse, batch.shape) == (True, (3, 2, 2))
    # With collatekit
    batch = Collate()(samples)
    assert (batch.is_sparse, batch.shape) == (True, (3, 2, 2))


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


@entry("Too many open files", needs="fork")
def too_many_open_files() -> None:
    """Each tensor that leaves a worker holds a file descriptor. It can also show as a hang, or as
    `received 0 items of ancdata`. Send a few large tensors."""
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


@entry("list indices must be integers or slices, not list")
def batch_sampler_as_sampler() -> None:
    """A batch sampler went in as `sampler=`, so each index is a whole batch. A dataset that takes
    lists, as a tensor does, gives no error, but an extra leading 1 such as `[1, 2, 1]`."""
    samples: Any = [tensor([i]) for i in range(4)]
    sampler = BatchSampler(range(4), batch_size=2, drop_last=False)
    with fails():
        list(DataLoader(samples, sampler=sampler))
    assert [batch.shape for batch in DataLoader(samples, batch_sampler=sampler)] == [(2, 1)] * 2

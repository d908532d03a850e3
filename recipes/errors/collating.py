"""Errors from samples that differ in size or structure."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, default_collate

from collatekit import Collate, Pack, Pad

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


@entry("stack expects each tensor to be equal size", "where only the channels differ")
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


@entry("expected sequence of length ... at dim")
def nested_ragged() -> None:
    """`torch.tensor` needs lists of equal length. If each sample is one list, make each a tensor
    and [pad them](tutorial.md). Here each sample is a list of lists, and both levels vary. Join the
    outer level, and pad the inner one."""
    samples = [[[1, 2, 3], [4]], [[5, 6]]]
    with fails():
        tensor(samples)
    rows = pad_sequence([tensor(row) for sample in samples for row in sample], batch_first=True)
    counts = [len(sample) for sample in samples]
    assert (rows.tolist(), counts) == ([[1, 2, 3], [4, 0, 0], [5, 6, 0]], [2, 1])
    # With collatekit
    batch = Collate(Pack(Pad()))(samples)
    assert batch.values.data.tolist() == [[1, 2, 3], [4, 0, 0], [5, 6, 0]]


@entry("setting an array element with a sequence ... inhomogeneous shape")
def ragged_numpy_array() -> None:
    """A NumPy array is a rectangle too, and these rows differ in length. Keep the samples in a
    list, and pad each batch. `dtype=object` only puts the error off until the array becomes a
    tensor."""
    samples = [[5, 6, 7], [8]]
    with fails():
        np.array(samples)
    batch = pad_sequence([tensor(sample) for sample in samples], batch_first=True)
    assert batch.tolist() == [[5, 6, 7], [8, 0, 0]]
    # With collatekit
    assert Pad()(samples).data.tolist() == [[5, 6, 7], [8, 0, 0]]


@entry("only one element tensors can be converted to Python scalars")
def tensor_of_tensors() -> None:
    """`torch.tensor` takes lists of numbers, so it tries to read each of these tensors as one
    number. Join tensors with `torch.stack` if their sizes are equal, and pad them if not. For
    integers, the message is `only integer tensors of a single element can be converted to an
    index`."""
    samples = [tensor([1.0, 2.0]), tensor([3.0])]
    with fails():
        tensor(samples)
    assert pad_sequence(samples, batch_first=True).tolist() == [[1, 2], [3, 0]]
    # With collatekit
    assert Pad()(samples).data.tolist() == [[1, 2], [3, 0]]


@entry("Sizes of tensors must match except in dimension")
def cat_of_other_widths() -> None:
    """`torch.cat` joins along one dim, and all the others must be equal. Here each sample is a row
    of its own length, as a tokenizer returns it. Take the rows out, and pad them.

    In a U-Net, the same message comes from a skip connection when a side of the image is not a
    multiple of the total stride. Pad the images up to such a multiple."""
    samples = [tensor([[5, 6, 7]]), tensor([[8, 9]])]
    with fails():
        torch.cat(samples)
    batch = pad_sequence([sample[0] for sample in samples], batch_first=True)
    assert batch.tolist() == [[5, 6, 7], [8, 9, 0]]
    # With collatekit
    assert Pad()([sample[0] for sample in samples]).data.tolist() == [[5, 6, 7], [8, 9, 0]]


@entry("The size of tensor a ... must match the size of tensor b ... at non-singleton dimension")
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


@entry("output with shape ... doesn't match the broadcast shape")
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


@entry("expected Tensor as element ... but got NoneType")
def none_sample() -> None:
    """`__getitem__` returned None. If the None comes first, the message is `found NoneType`. Leave
    such samples out only if that is meant: a forgotten `return` looks the same."""
    samples = [tensor([1, 2]), None, tensor([3, 4])]
    with fails():
        default_collate(samples)
    assert default_collate([x for x in samples if x is not None]).tolist() == [[1, 2], [3, 4]]
    # With collatekit
    assert Collate(skip_none=True)(samples).tolist() == [[1, 2], [3, 4]]


@entry("expected Tensor as element ... but got tuple")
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


@entry("expected Tensor as element ... but got numpy.ndarray")
def padded_arrays() -> None:
    """The default collate converts NumPy arrays, but `pad_sequence`, `torch.stack` and `torch.cat`
    don't. In a collate function of your own, convert each sample first."""
    samples: Any = [np.array([1, 2]), np.array([3])]
    with fails():
        pad_sequence(samples, batch_first=True)
    batch = pad_sequence([torch.from_numpy(sample) for sample in samples], batch_first=True)
    assert batch.tolist() == [[1, 2], [3, 0]]
    # With collatekit
    assert Pad()(samples).data.tolist() == [[1, 2], [3, 0]]


@entry("KeyError", "with a key that only some samples have")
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

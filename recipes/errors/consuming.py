"""Errors when the model or the loss meets the batch."""

import numpy as np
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
from torch.utils.data import BatchSampler, default_collate

from collatekit import BucketBatchSampler, Collate, Pack, Pad, Stack, masked, to_device

from .entry import entry, fails


@entry("'list' object has no attribute 'to'")
def list_to_device() -> None:
    """A field that is a Python list in the samples is still a list in the batch, with one tensor
    for each position. Make it a tensor in `__getitem__`.

    If the field is meant to be a list, as a detector's images are, move its items one by one. A
    batch of tuples is a list too, so unpack it before you move its parts."""
    samples = [{"ids": [5, 6]}, {"ids": [7, 8]}]
    with fails():
        default_collate(samples)["ids"].to("cpu")
    batch = default_collate([{"ids": tensor(sample["ids"])} for sample in samples])
    assert batch["ids"].to("cpu").tolist() == [[5, 6], [7, 8]]
    # With collatekit
    batch = to_device(Collate({"ids": Pad()})(samples), "cpu")  # moves any batch, lists too
    assert batch["ids"].data.tolist() == [[5, 6], [7, 8]]


@entry("conv2d() received an invalid combination of arguments")
def list_into_conv() -> None:
    """The collate function returned a list, and a layer takes one tensor. Pad into one, and then
    have the net [ignore the padding](../image_variable_size/README.md)."""
    images, conv = [torch.ones(3, 4, 5), torch.ones(3, 6, 4)], nn.Conv2d(3, 1, 1)
    with fails():
        conv(images)
    h, w = max(x.shape[1] for x in images), max(x.shape[2] for x in images)
    batch = torch.stack([F.pad(x, (0, w - x.shape[2], 0, h - x.shape[1])) for x in images])
    assert conv(batch).shape == (2, 1, 6, 5)
    # With collatekit
    assert conv(Pad(dims=(-2, -1))(images).data).shape == (2, 1, 6, 5)


@entry("must be Tensor, not list")
def list_into_layer() -> None:
    """A layer or a loss got a Python list. Make one tensor of it in the collate function, with
    padding if the samples differ in length."""
    samples, embedding = [tensor([1, 2]), tensor([3])], nn.Embedding(4, 2)
    with fails():
        embedding(samples)
    assert_close(embedding(pad_sequence(samples, batch_first=True))[1, :1], embedding(samples[1]))
    # With collatekit
    assert_close(embedding(Pad()(samples).data)[1, :1], embedding(samples[1]))


@entry("expected input ... to have ... channels, but got ... channels instead")
def hwc_vs_chw() -> None:
    """NumPy and PIL images are channels last, and collating doesn't permute them."""
    images, conv = [torch.ones(4, 5, 3)] * 2, nn.Conv2d(3, 1, 1)
    with fails():
        conv(default_collate(images))
    assert conv(default_collate([x.permute(2, 0, 1) for x in images])).shape == (2, 1, 4, 5)


@entry("Kernel size can't be greater than actual input size")
def shorter_than_the_kernel() -> None:
    """Every sample in this batch is shorter than the kernel. Padding to a longer batch mate hides
    that, so it tends to appear only with batches of similar size, or with one sample at prediction
    time. Give the convolution padding of its own, so that it takes any length."""
    samples, kernel = [tensor([1.0, 2.0]), tensor([4.0])], torch.ones(1, 1, 3)
    with fails():
        F.conv1d(pad_sequence(samples, batch_first=True)[:, None], kernel)
    sums = F.conv1d(pad_sequence(samples, batch_first=True)[:, None], kernel, padding="same")
    assert sums[0, 0].tolist() == [1 + 2, 1 + 2]
    assert sums[1, 0, :1].tolist() == [4]  # the rest of this row is padding


@entry("Output size is too small")
def smaller_than_the_pool() -> None:
    """Each pooling halves the image, and this one has no row left for the last. Padding to a larger
    batch mate hides that. Scale small images up, or pool with `ceil_mode=True`, which keeps a
    partial window. That also changes the output for other odd sizes, so train with it too."""
    image = torch.arange(8.0).reshape(1, 1, 2, 4)
    with fails():
        nn.Sequential(nn.MaxPool2d(2), nn.MaxPool2d(2))(image)
    net = nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), nn.MaxPool2d(2, ceil_mode=True))
    assert net(image).item() == image.max()


@entry("mat1 and mat2 shapes cannot be multiplied", "after a `flatten` of another image size")
def flatten_of_another_size() -> None:
    """`Flatten` gives a feature for each pixel, so the linear layer fits one image size only: here
    4 by 4. Pool over the pixels first, and it fits any size. In a padded batch, the pooling must
    then [leave the padding out](#a-conv-nets-prediction-changes-with-the-batch)."""
    image, conv = torch.randn(1, 3, 6, 5), nn.Conv2d(3, 2, 3, padding=1)
    with fails():
        nn.Sequential(conv, nn.Flatten(), nn.Linear(2 * 4 * 4, 7))(image)
    head = nn.Linear(2, 7)
    net = nn.Sequential(conv, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    assert_close(net(image), head(conv(image).sum((2, 3)) / (6 * 5)))
    # With collatekit
    net = nn.Sequential(conv, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 7))
    batch = Pad(dims=(-2, -1))([image[0], torch.randn(3, 9, 9)])
    assert_close(masked(net)(batch)[:1], net(image))


@entry("Expected target boxes to be a tensor of shape [N, 4]")
def detector_without_boxes() -> None:
    """An image has no objects, and `tensor([])` has the shape `[0]`, not `[0, 4]`. Reshape the
    boxes, which also mends a single box of shape `[4]`.

    A shape of `[1, N, 4]` means that the default collate added a batch dim. torchvision's detectors
    take a list of images and a list of dicts, so collate with `tuple(zip(*samples))`."""
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.rpn import AnchorGenerator

    backbone, anchors = nn.Conv2d(3, 4, 4, stride=4), AnchorGenerator(((8,),), ((1.0,),))
    model = FasterRCNN(backbone, 2, min_size=16, rpn_anchor_generator=anchors)
    image, boxes, labels = torch.rand(3, 16, 16), tensor([]), tensor([], dtype=torch.int64)
    with fails():
        model([image], [{"boxes": boxes, "labels": labels}])
    losses = model([image], [{"boxes": boxes.reshape(-1, 4), "labels": labels}])
    assert losses["loss_box_reg"] == 0  # there is no box to fit,
    assert losses["loss_classifier"] > 0  # but the image teaches what background is


@entry("mat1 and mat2 must have the same dtype, but got Double and Float")
def python_float64() -> None:
    """The default makes Python floats float64, and NumPy arrays are so already. A loss says
    `Found dtype Double but expected Float`."""
    samples, layer = [0.5, 1.5], nn.Linear(2, 1)
    with fails():
        layer(default_collate(samples))
    assert layer(default_collate(samples).float()).dtype == torch.float32
    # With collatekit
    assert layer(Collate(Stack(torch.float32))(samples)).dtype == torch.float32


@entry("Input type (double) and bias type (float) should be the same")
def float64_images() -> None:
    """Dividing a NumPy image by 255 makes it float64, and the layer's weights are float32."""
    images, conv = [np.full((3, 4, 5), 255, np.uint8) / 255] * 2, nn.Conv2d(3, 1, 1)
    with fails():
        conv(default_collate(images))
    assert_close(conv(default_collate(images).float()), conv(torch.ones(2, 3, 4, 5)))
    # With collatekit
    assert_close(conv(Stack(torch.float32)(images)), conv(torch.ones(2, 3, 4, 5)))


@entry("Input type (unsigned char) and bias type (float) should be the same")
def uint8_images() -> None:
    """Pixels from PIL or NumPy are uint8, from 0 to 255, and collating keeps them so. Divide the
    batch by 255, which gives float32 from 0 to 1. `.float()` alone doesn't scale them."""
    images, conv = [np.full((3, 4, 5), 255, np.uint8)] * 2, nn.Conv2d(3, 1, 1)
    with fails():
        conv(default_collate(images))
    assert_close(conv(default_collate(images) / 255), conv(torch.ones(2, 3, 4, 5)))


@entry("index out of range in self")
def ignore_index_into_embedding() -> None:
    """Labels padded with -100 went into an embedding. A decoder's inputs take the pad id."""
    targets, embedding = [tensor([1, 2]), tensor([3])], nn.Embedding(4, 2)
    with fails():
        embedding(pad_sequence(targets, batch_first=True, padding_value=-100))
    inputs = pad_sequence(targets, batch_first=True, padding_value=0)  # -100 is for the loss only
    assert embedding(inputs).shape == (2, 2, 2)
    # With collatekit
    labels = Pad(-100)(targets)
    assert embedding(labels.data.masked_fill(~labels.mask, 0)).shape == (2, 2, 2)


@entry("`lengths` array must be sorted in decreasing order")
def pack_unsorted() -> None:
    """Don't sort by hand, which misaligns the other fields. Let torch sort and unsort."""
    samples = [tensor([1.0]), tensor([2.0, 3.0])]
    with fails():
        pack_sequence(samples)
    padded, _ = pad_packed_sequence(pack_sequence(samples, enforce_sorted=False), batch_first=True)
    assert padded.tolist() == [[1, 0], [2, 3]]


@entry("Length of all samples has to be greater than 0")
def pack_zero_length() -> None:
    """A sequence is empty. `clamp(min=1)` alone would invent a state from padding, so put the
    initial state back."""
    padded, lengths = pad_sequence([torch.ones(2, 1), torch.ones(0, 1)]), tensor([2, 0])
    with fails():
        pack_padded_sequence(padded, lengths, enforce_sorted=False)
    _, state = nn.GRU(1, 1)(
        pack_padded_sequence(padded, lengths.clamp(min=1), enforce_sorted=False)
    )
    state = state[0] * (lengths > 0)[:, None]
    assert (state[0] != 0, state[1] == 0) == (True, True)


@entry("'lengths' argument should be a 1D CPU int64 tensor")
def pack_lengths_on_gpu() -> None:
    """The lengths moved with the batch. Leave them on the CPU, or pass `lengths.cpu()`. The device
    "meta" stands in for a GPU here."""
    samples = [torch.ones(3, 1), torch.ones(2, 1)]
    lengths = tensor([len(sample) for sample in samples])
    with fails():
        pack_padded_sequence(pad_sequence(samples).to("meta"), lengths.to("meta"))
    packed = pack_padded_sequence(pad_sequence(samples).to("meta"), lengths)
    assert (packed.data.is_meta, packed.batch_sizes.tolist()) == (True, [2, 2, 1])
    # With collatekit
    moved = Pad()(samples).to("meta")  # the lengths stay behind
    assert (moved.data.is_meta, moved.lengths.tolist()) == (True, [3, 2])


@entry("Expected hidden[0] size")
def state_for_another_batch_size() -> None:
    """The initial state was made for a fixed batch size, and this batch is smaller, as the last one
    often is. Leave the state out, and the LSTM starts from zeros of the right size. If you need a
    state of your own, take its size from the batch. Its shape is `[layers, B, hidden]` even with
    `batch_first=True`."""
    lstm, last_batch = nn.LSTM(1, 2, batch_first=True), torch.randn(3, 5, 1)
    with fails():
        lstm(last_batch, (torch.zeros(1, 32, 2), torch.zeros(1, 32, 2)))
    outputs, _ = lstm(last_batch)
    alone, _ = lstm(last_batch[0], (torch.zeros(1, 2), torch.zeros(1, 2)))
    assert_close(outputs[0], alone)


@entry("Expected more than 1 value per channel when training")
def last_batch_of_one() -> None:
    """The last batch has one sample. `drop_last=True` leaves it out of that epoch, and
    `BucketBatchSampler` spreads such a remainder."""
    data, norm = torch.randn(33, 2), nn.BatchNorm1d(2)
    with fails():
        [norm(data[batch]) for batch in BatchSampler(range(33), 32, drop_last=False)]
    assert [len(norm(data[batch])) for batch in BatchSampler(range(33), 32, drop_last=True)] == [32]
    # With collatekit
    sampler = BucketBatchSampler([1] * 33, batch_size=32)
    assert sorted(len(norm(data[batch])) for batch in sampler) == [16, 17]


@entry("offsets[0] has to be 0")
def offsets_without_zero() -> None:
    """The running sum of the lengths is where each sample ends. Offsets start with a 0."""
    ids, lengths = tensor([7, 3, 5]), tensor([2, 1])
    bag = nn.EmbeddingBag(9, 2, include_last_offset=True)
    with fails():
        bag(ids, lengths.cumsum(0))
    assert bag(ids, F.pad(lengths.cumsum(0), (1, 0))).shape == (2, 2)
    # With collatekit
    batch = Pack()([[7, 3], [5]])
    assert bag(batch.values, batch.offsets).shape == (2, 2)


@entry("Expected input batch_size ... to match target batch_size")
def embedding_bag_offsets() -> None:
    """`offsets` has B + 1 entries, so `EmbeddingBag` returned a row too many, silently."""
    ids, offsets = tensor([7, 3, 5]), tensor([0, 2, 3])
    with fails():
        F.cross_entropy(nn.EmbeddingBag(9, 2)(ids, offsets), tensor([0, 1]))
    assert nn.EmbeddingBag(9, 2, include_last_offset=True)(ids, offsets).shape == (2, 2)
    # With collatekit
    batch, bag = Pack()([[7, 3], [5]]), nn.EmbeddingBag(9, 2, include_last_offset=True)
    assert bag(batch.values, batch.offsets).shape == (2, 2)

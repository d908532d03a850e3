import array

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision.transforms.v2.functional as TF
from PIL import Image
from torch import tensor

from collatekit import Collate, CollateError, Keep, Pack, Pad, Resize, Stack

from .helpers import assert_refused, assert_tensor

NUMBERS = np.arange(6, dtype=np.float32)


@pytest.mark.parametrize(
    "values",
    [
        NUMBERS[::-1],
        NUMBERS[::2],
        NUMBERS.astype(">f4"),
        np.frombuffer(NUMBERS.tobytes(), np.float32),
        np.frombuffer(bytearray(b"x" + NUMBERS.tobytes()), np.float32, offset=1),
        np.array([(1, 2.0), (3, 4.0)], "u1,f4")["f1"],
        np.broadcast_to(np.float32(2), 3),
        np.asfortranarray(NUMBERS.reshape(2, 3)),
        np.arange(4, dtype=np.ulonglong),
        np.arange(4, dtype=np.uint16),
        array.array("i", [1, 2]),
    ],
)
@pytest.mark.filterwarnings("error")
def test_arrays_are_taken_however_they_lie_in_memory(values):
    for batch in (Pad()([values, values[:1]]), Pack()([values, values[:1]])):
        assert [sample.tolist() for sample in batch.unbind()] == [
            values.tolist(),
            values[:1].tolist(),
        ]
    assert Stack()([values]).tolist() == [values.tolist()]


@pytest.mark.parametrize(
    ("values", "expected", "dtype"),
    [
        ([True, False], [True, False], torch.bool),
        ([True, 2], [1, 2], torch.int64),
        ([2**62 + 1, 1], [2**62 + 1, 1], torch.int64),
        ([0.1, np.float64(0.1)], [0.1, 0.1], torch.float64),
        ([[0.1], [np.float64(0.1)]], [[0.1], [0.1]], torch.float64),
        ([[0.1, np.float64(0.1)]], [[0.1, 0.1]], torch.float64),
        ([np.uint8(200), np.int8(-1)], [200, -1], torch.int16),
        ([np.uint16(60000), np.int8(-1)], [60000, -1], torch.int32),
        ([tensor(1.0).half(), tensor(2.0).bfloat16()], [1, 2], torch.float32),
        ([(1, 2), range(2)], [[1, 2], [0, 1]], torch.int64),
        ([1j, 2], [1j, 2], torch.complex64),
    ],
)
def test_the_dtype_is_the_same_in_any_order(values, expected, dtype):
    assert_tensor(Stack()(values), expected, dtype)
    assert_tensor(Stack()(values[::-1]), expected[::-1], dtype)


def test_a_pinned_dtype_is_reached_without_a_detour_through_float32():
    exact = [[0.1, 2**40 + 1], [0.3]]
    assert [row.tolist() for row in Pad(dtype=torch.float64)(exact).unbind()] == exact


@pytest.mark.parametrize(
    ("rule", "values", "word"),
    [
        (Stack(torch.int64), [0.5], "0.5"),
        (Stack(torch.int64), [float("nan")], "nan"),
        (Pad(dtype=torch.uint8), [[1], [300]], "sample 1 holds 300"),
        (Pack(dtype=torch.uint8), [tensor([-1], dtype=torch.int8)], "-1"),
        (Stack(torch.bool), [2], "2"),
        (Pad(dtype=torch.bfloat16), [[257, 30001]], "257"),
        (Pack(dtype=torch.float16), [tensor([2049])], "2049"),
        (Pad(dtype=torch.float32), [[1], [2**24 + 1]], str(2**24 + 1)),
        (Stack(torch.float64), [np.array([2**53 + 1])], str(2**53 + 1)),
        (Stack(torch.bfloat16), [257], "257"),
        (Pad(0j), [[1.0]], "pad value 0j"),
        (Pad(permute=(1, 0)), [[1.0]], "can't permute"),
        (Stack(torch.float32), [1j], "1j"),
        (Stack(), [1e300], "float64"),
        (Stack(), [2**70], "64 bits"),
        (Stack(), [np.uint64(2**63), -1], str(2**63)),
        (Stack(), [tensor(100_000), tensor(1.0).half()], "100000"),
        (Stack(), [np.ma.array([1, 2], mask=[0, 1])], "masked"),
        (Pad(), [np.array(["a"])], "Keep()"),
        (Pad(), [["a"]], "Pack(Keep())"),
        (Pad(), [1, 2], "single number"),
        (Pad(dims=(0, -1)), [[1]], "twice"),
        (Pad(-100), [np.ones(1, np.uint8)], "pad value -100"),
        (Pad(0.5), [[1]], "pad value 0.5"),
        (Pad(float("-inf")), [[1]], "pad value -inf"),
        (Pad(2), [[True]], "pad value 2"),
        (Pad(-1e9), [torch.ones(1).half()], "pad value"),
        (Pad(50257), [torch.ones(1).half()], "pad value"),
        (Pack(Keep()), ["abc"], "needs a list"),
        (Resize(4), [torch.ones(3, 0, 2)], "empty"),
        (Resize(4), [torch.ones(2, 2).long()], 'mode="nearest"'),
    ],
)
@pytest.mark.filterwarnings("ignore:Casting complex")
def test_nothing_is_narrowed_silently(rule, values, word):
    assert_refused(rule, values, word)


def test_padding_that_would_blow_up_is_refused_before_it_is_allocated():
    strips = [torch.ones(1, 10**6), torch.ones(10**6, 1)]
    assert_refused(Pad(dims=(0, 1)), strips, "GiB", "BucketBatchSampler")
    assert_refused(Pad(size=10**13), [[1]], "GiB")


@pytest.mark.parametrize(
    "make",
    [
        lambda: Pad(side="top"),
        lambda: Pad(dims=()),
        lambda: Pad(dims=(0, 0)),
        lambda: Pad(multiple_of=0),
        lambda: Pad(size=(3, 4)),
        lambda: Pad(size=10, multiple_of=8),
        lambda: Pad("x"),
        lambda: Pad(permute=(1, 1)),
        lambda: Pad(-1, dtype=torch.uint8),
        lambda: Stack(np.float32),
        lambda: Pack(Keep(), dim=1),
        lambda: Pack(Collate(skip_none=True)),
        lambda: Resize(0),
        lambda: Resize(4, mode="cubic"),
    ],
)
def test_bad_arguments_are_refused_when_the_rule_is_made(make):
    with pytest.raises(CollateError, match="Fix"):
        make()


def test_multiple_of_and_size_apply_per_dim():
    images = [torch.ones(3, 5, 9), torch.ones(3, 8, 2)]
    assert Pad(dims=(1, 2), multiple_of=8)(images).data.shape == (2, 3, 8, 16)
    assert Pad(dims=(2, 1), size=(10, 12))(images).data.shape == (2, 3, 12, 10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.bool])
@pytest.mark.parametrize("value", [0, 1])
def test_a_batch_of_several_megabytes_equals_torchs_padding(dtype, value):
    images = [torch.randint(2, (3, *size)).to(dtype) for size in [(1024, 7), (5, 1000)]]
    margins = [(0, 1000 - x.shape[2], 0, 1024 - x.shape[1]) for x in images]
    expected = [F.pad(x, margin, value=value) for x, margin in zip(images, margins, strict=True)]
    batch = Pad(value, dims=(-2, -1))(images).data
    assert batch.dtype == dtype
    assert torch.equal(batch, torch.stack(expected))


def test_a_batch_of_empty_lists_takes_the_pinned_dtype():
    assert_tensor(Pad(dtype=torch.int64)([[], []]).data, [[], []], torch.int64)
    assert_tensor(Pack(dtype=torch.int64)([[], []]).values, [], torch.int64)
    assert Pack(dim=1)([[], torch.ones(2, 3)]).offsets.tolist() == [0, 0, 3]


@pytest.mark.parametrize("each", [Keep(), Pad(), Pack(), Stack(), Collate(), Collate({"a": Pad()})])
def test_pack_each_takes_a_batch_with_no_items(each):
    assert [len(sample) for sample in Pack(each)([[], []]).unbind()] == [0, 0]


@pytest.mark.parametrize("width", [1, 5000])
def test_gradients_flow_through_padding(width):
    samples = [torch.ones(n, width, requires_grad=True) for n in (2, 1)]
    (Pad()(samples).data * 3).sum().backward()
    assert all((sample.grad == 3).all() for sample in samples)


@pytest.mark.parametrize(("mode", "channels"), [("L", 1), ("1", 1), ("P", 1), ("RGBA", 4)])
def test_pil_images_of_any_mode_are_uint8_channels_first(mode, channels):
    batch = Pad(dims=(-2, -1))([Image.new(mode, (4, 2)), Image.new(mode, (3, 5))])
    assert (batch.data.shape, batch.data.dtype) == ((2, channels, 5, 4), torch.uint8)


def test_resize_matches_torchvision():
    images = [torch.rand(5, 30, 17), torch.rand(5, 4, 9)]
    expected = torch.stack([TF.resize(image, [8, 12], antialias=True) for image in images])
    torch.testing.assert_close(Resize((8, 12))(images), expected)
    as_bytes = Resize((8, 12))([(image * 255).round().byte() for image in images])
    assert as_bytes.dtype == torch.uint8
    torch.testing.assert_close(as_bytes.float(), expected * 255, atol=1.01, rtol=0)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_nearest_keeps_labels_exact(mode):
    labels = torch.arange(35).view(5, 7)
    expected = torch.nn.functional.interpolate(labels[None, None].float(), (3, 9), mode=mode)[0]
    assert torch.equal(Resize((3, 9), mode=mode)([labels + 2**60]), expected.long() + 2**60)


def test_integers_that_a_float_holds_and_single_features_are_cast():
    assert Pad(dtype=torch.bfloat16)([[256, 3]]).data.tolist() == [[256, 3]]
    assert Stack(torch.float32)([2**24 + 1]).tolist() == [2**24]


@pytest.mark.parametrize("samples", [[1, 2], [0.5], [[1], [2]], [True]])
def test_a_batch_owns_its_memory_as_default_collates_does(samples):
    rows = [[1, 2], [3]]
    for batch in (Collate()(samples), Pad()(rows).data, Pack()(rows).values):
        assert batch.resize_(100).shape == (100,)

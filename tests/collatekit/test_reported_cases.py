"""Kinds of input from public bug reports, each with its right outcome."""

import pathlib

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn, tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils._pytree import tree_leaves
from torch.utils.data._utils.pin_memory import pin_memory

from collatekit import Collate, Keep, Pack, Pad, Stack, to_device, uncollate

from .helpers import Encoding, assert_refused, assert_same, assert_tensor, load

T, N = True, False


def test_images_of_two_sizes_are_padded_and_come_back():
    samples = [(torch.ones(3, 2, 4), 0), (torch.full((3, 3, 2), 2.0), 1)]
    assert_refused(Collate(), samples, 'field "0"', "[3, 2, 4]", "[3, 3, 2]", "Pad(dims=(1, 2))")
    images, labels = batch = Collate({0: Pad(dims=(-2, -1))})(samples)
    assert images.data.shape == (2, 3, 3, 4)
    assert images.sizes.tolist() == [[2, 4], [3, 2]]
    assert images.mask.shape == (2, 3, 4)
    assert images.mask.sum((1, 2)).tolist() == [8, 6]
    assert labels.tolist() == [0, 1]
    assert_same([image for image, _ in uncollate(batch)], [image for image, _ in samples])


@pytest.mark.parametrize("workers", [0, 1])
def test_a_size_mismatch_reads_the_same_in_a_worker(workers):
    samples = [tensor([1, 2, 3]), tensor([4])]
    assert_refused(lambda s: load(s, Collate(), num_workers=workers), samples, "[3]", "[1]")
    batch = load(samples, Collate(Pad()), num_workers=workers)
    assert batch.data.tolist() == [[1, 2, 3], [4, 0, 0]]
    assert batch.lengths.tolist() == [3, 1]


@pytest.mark.parametrize("grey", [(1, 2, 2), (2, 2)])
def test_grey_among_rgb_is_refused(grey):
    samples = [torch.ones(grey), torch.ones(3, 2, 2), torch.ones(4, 2, 2)]
    words = "sample 0", "sample 1", str(list(grey)), "[3, 2, 2]", ".convert('RGB')"
    assert_refused(Collate(Pad(dims=(-2, -1))), samples, *words)


@pytest.mark.parametrize("rule", [None, Pad(), Pad(dims=(-2, -1)), Pad(dims=(0, 1))])
def test_channels_last_among_channels_first_is_refused(rule):
    samples = [np.ones((4, 5, 3), np.float32), np.ones((3, 4, 5), np.float32)]
    assert_refused(Collate(rule), samples, "permutations of each other", "permute(")


def test_channels_last_images_get_their_own_hint():
    samples = [torch.ones(20, 30, 128), torch.ones(25, 18, 128)]
    assert_refused(Collate(Pad(dims=(-2, -1))), samples, "channels last", "permute=(2, 0, 1)")


@pytest.mark.parametrize("order", [1, -1])
def test_an_image_with_no_boxes_takes_dims_and_dtype_from_its_mates(order):
    samples = [
        {"boxes": tensor([]), "labels": tensor([])},
        {"boxes": tensor([[0.0, 0.0, 2.0, 2.0]]), "labels": tensor([7])},
    ]
    batch = Collate({"boxes": Pad(), "labels": Pad()})(samples[::order])
    assert batch["boxes"].data.shape == (2, 1, 4)
    assert batch["boxes"].mask.tolist() == [[N], [T]][::order]
    assert_tensor(batch["labels"].data, [[0], [7]][::order], torch.int64)


def test_lists_of_dicts_are_kept_or_packed_never_transposed():
    first = [{"box": [0, 0, 1, 1], "cls": 3}]
    second = [{"box": [1, 1, 2, 2], "cls": 4}, {"box": [0, 1, 3, 3], "cls": 5}]
    samples = [{"objects": first}, {"objects": second}]
    assert Collate()(samples) == {"objects": [first, second]}
    assert Collate()([samples[0]] * 2) == {"objects": [first, first]}
    objects = Collate({"objects": Pack(Collate())})(samples)["objects"]
    assert objects.values["box"].shape == (3, 4)
    assert objects.values["cls"].tolist() == [3, 4, 5]
    assert objects.offsets.tolist() == [0, 1, 3]


def test_two_ragged_levels_take_pack_of_pad():
    samples = [[[1, 2, 3], [4]], [[5, 6]]]
    assert_refused(Collate(Pad()), samples, "Pack(Pad())")
    assert_refused(Collate(), samples, "Pack(Pad())")
    batch = Collate(Pack(Pad()))(samples)
    assert batch.values.data.tolist() == [[1, 2, 3], [4, 0, 0], [5, 6, 0]]
    assert batch.values.lengths.tolist() == [3, 1, 2]
    assert batch.offsets.tolist() == [0, 2, 3]


def test_a_time_axis_of_one_is_padded_not_repeated():
    samples = [tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]]), tensor([[7.0], [8.0]])]
    assert_refused(Pad(), samples, "Pad(dims=1)")
    batch = Pad(dims=-1)(samples)
    assert batch.data.tolist() == [[[1, 2, 3], [4, 5, 6]], [[7, 0, 0], [8, 0, 0]]]
    assert batch.lengths.tolist() == [3, 1]


def test_a_tokenizers_leading_one_is_named_and_never_squeezed_by_guess():
    samples = [Encoding(input_ids=tensor([[5, 6, 7]])), Encoding(input_ids=tensor([[8, 9]]))]
    assert_refused(Collate({"input_ids": Pad()}), samples, '"input_ids"', "size 1", "squeeze(0)")
    batch = Collate({"input_ids": lambda ids: Pad()([i.squeeze(0) for i in ids])})(samples)
    assert type(batch) is Encoding
    assert batch["input_ids"].data.tolist() == [[5, 6, 7], [8, 9, 0]]
    assert batch["input_ids"].mask.tolist() == [[T, T, T], [T, T, N]]


def test_a_none_sample_is_refused_or_skipped():
    samples = [tensor([1, 2]), None, tensor([3, 4])]
    assert_refused(Collate(), samples, "sample 1", "skip_none")
    assert Collate(skip_none=True)(samples).tolist() == [[1, 2], [3, 4]]
    assert Collate(skip_none=True)([None, None]) is None


def test_pil_images_become_uint8_channels_first():
    colours = [(10, 20, 30), (40, 50, 60)]
    images, _ = Collate()([(Image.new("RGB", (4, 2), colour), 0) for colour in colours])
    assert images.shape == (2, 3, 2, 4)
    assert_tensor(images[0, :, 0, 0], [10, 20, 30], torch.uint8)


def test_paths_are_kept():
    paths = [pathlib.Path("a.png"), pathlib.Path("b.png")]
    batch = Collate()([{"x": torch.ones(2), "file": path} for path in paths])
    assert batch["x"].shape == (2, 2)
    assert batch["file"] == paths


def test_pandas_rows_as_arrays_and_as_series():
    table = pd.DataFrame({"size": [1.5, 2.5], "flag": [True, False]})
    rows = [table.iloc[0], table.iloc[1]]
    stacked = Collate(Stack(dtype=torch.float32))([row.to_numpy() for row in rows])
    assert_tensor(stacked, [[1.5, 1], [2.5, 0]], torch.float32)
    batch = Collate()(rows)
    assert batch["size"].tolist() == [1.5, 2.5]
    assert_tensor(batch["flag"], [True, False], torch.bool)


def test_a_key_that_only_some_samples_have_is_never_dropped():
    samples = [{"x": 1}, {"x": 2, "weight": 0.5}]
    assert_refused(Collate(), samples, "'weight' is in sample 1 but missing from sample 0")
    assert_refused(Collate(), samples[::-1], "'weight' is in sample 0 but missing from sample 1")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("order", [1, -1])
def test_integers_among_floats_are_promoted_not_truncated(workers, order):
    samples = [{"a": x, "b": x} for x in (tensor([1, 2]), tensor([0.5, 1.5]))][::order]
    batch = load(samples, Collate({"b": Pad()}), num_workers=workers)
    for data in (batch["a"], batch["b"].data):
        assert_tensor(data, [[1, 2], [0.5, 1.5]][::order], torch.float32)
    assert_tensor(Collate()([tensor(1), 2][::order]), [1, 2][::order], torch.int64)


def test_python_floats_are_float32_unless_pinned():
    samples = [(torch.ones(2), 0.5), (torch.ones(2), 1.7e9 + 0.5)]
    assert Collate()(samples)[1].dtype == torch.float32
    assert_tensor(Collate({1: Stack(torch.float64)})(samples)[1], [0.5, 1.7e9 + 0.5], torch.float64)


def test_lists_are_not_transposed():
    batch = Collate()([{"ids": [1, 2, 3], "tags": ["a", "b"]}, {"ids": [4, 5, 6], "tags": ["c"]}])
    assert batch["ids"].tolist() == [[1, 2, 3], [4, 5, 6]]
    assert batch["tags"] == [["a", "b"], ["c"]]


def test_graph_edges_are_shifted_by_node_counts():
    graphs = [
        {"x": torch.ones(3, 1), "edges": tensor([[0], [1]])},
        {"x": torch.ones(2, 1), "edges": tensor([[0, 1], [1, 0]])},
    ]
    batch = Collate({"x": Pack(), "edges": Pack(dim=1)})(graphs)
    nodes, edges = batch["x"], batch["edges"]
    assert nodes.values.shape == (5, 1)
    assert nodes.batch_index.tolist() == [0, 0, 0, 1, 1]
    assert (edges.values + nodes.offsets[edges.batch_index]).tolist() == [[0, 3, 4], [1, 4, 3]]


def test_masks_come_from_lengths_when_the_pad_id_is_a_real_token():
    batch = Pad(value=2)([tensor([5, 6, 2]), tensor([7, 2])])
    assert batch.data.tolist() == [[5, 6, 2], [7, 2, 2]]
    assert batch.data.masked_fill(~batch.mask, -100).tolist() == [[5, 6, 2], [7, 2, -100]]


def test_labels_padded_with_the_ignore_index_keep_their_real_zero():
    samples = [
        {"logits": tensor([[0.0, 4.0]] * 3), "labels": tensor([1, 1, 1])},
        {"logits": tensor([[4.0, 0.0]]), "labels": tensor([0])},
    ]
    batch = Collate({"logits": Pad(), "labels": Pad(-100)})(samples)
    assert batch["labels"].data.tolist() == [[1, 1, 1], [0, -100, -100]]
    loss = F.cross_entropy(batch["logits"].data.mT, batch["labels"].data)
    assert loss.item() == pytest.approx(0.0181, abs=1e-4)


def test_a_fixed_size_never_cuts_labels_off():
    assert_refused(Pad(-100, size=2), [tensor([1]), tensor([-100, -100, 1])], "sample 1", "size 3")


def test_left_padding_gives_positions_through_its_mask():
    batch = Pad(side="left")([tensor([4, 5, 6]), tensor([7])])
    assert batch.data.tolist() == [[4, 5, 6], [0, 0, 7]]
    assert (batch.mask.cumsum(1) - 1).clamp(min=0).tolist() == [[0, 1, 2], [0, 0, 0]]
    assert [tokens[-1] for tokens in batch.unbind()] == [6, 7]


def test_packed_documents_know_their_boundaries():
    batch = Pack()([tensor([1.0, 2.0, 3.0]), tensor([4.0, 5.0])])
    assert batch.positions.tolist() == [0, 1, 2, 0, 1]
    assert batch.offsets.tolist() == [0, 3, 5]
    visible = (batch.batch_index[:, None] == batch.batch_index).tril().float()
    assert (visible @ batch.values / visible.sum(1)).tolist() == [1, 1.5, 2, 4, 4.5]


def test_the_count_of_real_tokens_gives_the_token_mean():
    batch = Pad()([tensor([4.0]), tensor([1.0, 1.0, 1.0])])
    assert batch.data.sum() / batch.lengths.sum() == 1.75


def test_the_mask_is_what_scaled_dot_product_attention_wants():
    batch = Pad()([tensor([[1.0], [3.0]]), tensor([[5.0]])])
    query = torch.zeros(2, 1, 1)
    output = F.scaled_dot_product_attention(query, batch.data, batch.data, batch.mask[:, None])
    assert output.flatten().tolist() == [2, 5]


@pytest.mark.parametrize("width", [3, 8])
def test_batchnorm_on_the_packed_steps_counts_no_padding(width):
    batch = Pad(size=width)([tensor([[1.0], [2.0], [3.0]]), tensor([[6.0]])])
    norm = nn.BatchNorm1d(1, momentum=1)
    norm(batch.to_packed().values)
    assert (norm.running_mean.item(), norm.running_var.item()) == pytest.approx((3, 14 / 3))


def test_lengths_pack_an_rnn_batch_in_any_order_and_at_any_width():
    samples = [(torch.ones(2, 1), "short"), (torch.ones(5, 1), "long")]
    steps, names = Collate({0: Pad(size=6)})(samples)
    lstm = nn.LSTM(1, 1, batch_first=True, bidirectional=True)
    for parameter in lstm.parameters():
        nn.init.constant_(parameter, 0.5)
    packed = pack_padded_sequence(steps.data, steps.lengths, True, enforce_sorted=False)
    output, _ = pad_packed_sequence(lstm(packed)[0], True, total_length=steps.mask.shape[1])
    assert steps.with_data(output).unbind()[0][0].tolist() == pytest.approx([0.5144, 0.7613], 1e-3)
    assert names == ["short", "long"]


def test_lengths_stay_on_the_cpu_when_the_batch_moves():
    batch = to_device(Collate({"x": Pad()})([{"x": torch.ones(n, 1)} for n in (3, 2)]), "meta")
    assert batch["x"].data.is_meta
    assert batch["x"].mask.is_meta
    assert_tensor(batch["x"].lengths, [3, 2], torch.int64)


def test_the_loaders_pinning_reaches_every_tensor(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self + 100)
    sample = {"a": [1], "b": [2], "c": [[3]], "d": tensor(4)}
    batch = Collate({"a": Pad(), "b": Pack(), "c": Pack(Pad()), "d": Keep()})([sample])
    leaves = tree_leaves(pin_memory(batch))
    assert len(leaves) == 8
    assert all(leaf.min() >= 100 for leaf in leaves)


def test_many_small_tensors_leave_a_worker_as_two():
    batch = load([[tensor([i]) for i in range(100)]] * 2, Collate(Pack()), num_workers=1)
    assert batch.values.numel() == 200
    assert batch.offsets.tolist() == [0, 100, 200]
    assert len(tree_leaves(batch)) == 2

import pytest
import torch
from torch import tensor
from torch.nn.utils.rnn import pack_sequence
from torch.utils._pytree import tree_map

from collatekit import Collate, CollateError, Keep, Pack, Packed, Pad, to_device, uncollate

from .helpers import Item, assert_same

TOKENS = [tensor([5, 6, 7]), tensor([8]), tensor([9, 4])]


def test_broadcast_mask_is_right_when_the_batch_size_equals_the_channels():
    batch = Pad(1, dims=(-2, -1))([torch.ones(2, 3, 1), torch.ones(2, 1, 2)])
    assert batch.broadcast_mask.shape == (2, 1, 3, 2)
    assert (batch.data * batch.broadcast_mask).sum((2, 3)).tolist() == [[3, 3], [2, 2]]


def test_with_data_and_with_values_keep_the_sizes_and_check_them():
    table = torch.randn(10, 4)
    padded, packed = Pad()(TOKENS), Pack()(TOKENS)
    assert_same(padded.with_data(table[padded.data]).unbind(), [table[t] for t in TOKENS])
    assert_same(packed.with_values(table[packed.values]).unbind(), [table[t] for t in TOKENS])
    for wrong in (torch.ones(3, 2), torch.ones(3), torch.ones(2, 3)):
        with pytest.raises(CollateError, match="with_data"):
            padded.with_data(wrong)
        with pytest.raises(CollateError, match="with_values"):
            packed.with_values(wrong)


@pytest.mark.parametrize("dim", [0, 1])
def test_to_nested_is_torchs_jagged_layout(dim):
    samples = [torch.randn(n, 4).movedim(0, dim) for n in (2, 3)]
    nested = Pack(dim=dim)(samples).to_nested()
    assert nested.layout == torch.jagged
    assert_same(list(nested.unbind()), samples)


def test_what_needs_one_dim_or_one_tensor_says_so():
    with pytest.raises(CollateError, match="one padded dim"):
        _ = Pad(dims=(0, 1))([torch.ones(2, 2)]).lengths
    with pytest.raises(CollateError, match="one tensor"):
        Pack(Keep())([["a"]]).to_padded()


def test_to_casts_the_data_and_never_the_sizes():
    assert Pad()(TOKENS).to(torch.float16).sizes.dtype == torch.int64
    assert Pad()(TOKENS).to("cpu", torch.float16).data.dtype == torch.float16
    packed = Pack(Pad())([TOKENS]).to("meta", torch.float16, non_blocking=True)
    assert (packed.values.data.dtype, packed.offsets.dtype) == (torch.float16, torch.int64)
    assert packed.offsets.is_meta


def test_len_and_repr():
    assert len(Pad()(TOKENS)) == len(Pack()(TOKENS)) == 3
    assert repr(Pad()(TOKENS)) == "Padded(data=int64[3, 3], dims=(0,), side='right')"
    assert repr(Pack()(TOKENS)) == "Packed(values=int64[6], samples=3, dim=0)"


def test_batches_are_pytrees():
    samples = [{"a": t, "b": t, "c": t} for t in TOKENS]
    batch = Collate({"a": Pad(side="left"), "b": Pack(), "c": Keep()})(samples)
    assert_same(uncollate(tree_map(torch.clone, batch)), samples)


def test_to_device_moves_any_batch():
    batch = {"item": Item(Pack()(TOKENS), [tensor(1), "text"]), "rnn": pack_sequence(TOKENS[:1])}
    moved = to_device(batch, "meta", non_blocking=True)
    assert moved["item"].ids.values.is_meta
    assert moved["item"].label[0].is_meta
    assert moved["item"].label[1] == "text"
    assert (moved["rnn"].data.is_meta, moved["rnn"].batch_sizes.is_meta) == (True, False)
    assert not batch["item"].ids.values.is_meta


def test_uncollate_tells_kept_tensors_from_a_list_of_fields():
    square = [tensor([1, 2]), tensor([3, 4])]
    assert_same(uncollate(Collate(Keep())(square)), square)
    assert_same(uncollate(Collate()([square, square])), [square, square])


def test_uncollate_refuses_fields_that_disagree():
    with pytest.raises(CollateError, match="different numbers of samples"):
        uncollate({"a": torch.ones(2), "b": torch.ones(3)})


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_batches_are_pinned_and_reach_the_gpu():
    padded, packed = Pad()(TOKENS).pin_memory(), Pack()(TOKENS).pin_memory()
    assert all(t.is_pinned() for t in (padded.data, packed.values, packed.offsets))
    padded, packed = to_device((padded, packed), "cuda", non_blocking=True)
    assert (padded.mask.is_cuda, padded.lengths.is_cuda, packed.offsets.is_cuda) == (1, 0, 1)


def test_to_padded_keeps_gradients_and_refuses_what_pad_refuses():
    values = torch.ones(2, 3, requires_grad=True)
    padded = Packed(values, torch.tensor([0, 1, 3]), dim=-1).to_padded(5)
    assert padded.data.tolist() == [[[1, 5], [1, 5]], [[1, 1], [1, 1]]]
    assert torch.autograd.grad(padded.data.sum(), values)[0].tolist() == [[1] * 3] * 2
    assert Pack()([]).to_padded().data.shape == (0, 0)
    with pytest.raises(CollateError, match="can't hold the pad value -1"):
        Pack(dtype=torch.uint8)([[1], []]).to_padded(-1)
    lopsided = Packed(torch.zeros(10**6), torch.tensor([0] * 1000 + [10**6]))
    with pytest.raises(CollateError, match="past the limit of 2 GiB"):
        lopsided.to_padded()

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from collatekit import Collate, Keep, Pack, Pad, Resize, Stack, uncollate

from .helpers import Item, assert_same, load

DTYPES = [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.complex128]


@st.composite
def ragged(draw, most_dims=3):
    """Tensors of one dtype, and the dims in which they differ."""
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 50]), min_size=1, max_size=3))
    dims = draw(
        st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=most_dims, unique=True)
    )
    dtype = draw(st.sampled_from(DTYPES))
    generator = torch.Generator().manual_seed(0)
    samples = []
    for _ in range(draw(st.integers(1, 5))):
        own = [draw(st.integers(0, 4)) if d in dims else n for d, n in enumerate(shape)]
        samples.append(torch.randint(0, 9, own, generator=generator).to(dtype))
    return samples, tuple(dim - len(shape) * draw(st.booleans()) for dim in dims)


@given(ragged(), st.sampled_from(["left", "right"]), st.integers(1, 4))
def test_pad_equals_f_pad_and_uncollate_undoes_it(case, side, multiple_of):
    samples, dims = case
    batch = Pad(1, dims=dims, side=side, multiple_of=multiple_of)(samples)
    assert all(batch.data.shape[1:][dim] % multiple_of == 0 for dim in dims)
    real = batch.broadcast_mask.expand_as(batch.data)
    for sample, row, mask in zip(samples, batch.data, real, strict=True):
        gaps = [full - size for full, size in zip(row.shape, sample.shape, strict=True)][::-1]
        amounts = [n for gap in gaps for n in ((0, gap) if side == "right" else (gap, 0))]
        assert torch.equal(row, F.pad(sample, amounts, value=1))
        assert torch.equal(mask, F.pad(torch.ones_like(sample, dtype=torch.bool), amounts))
    assert_same(uncollate(batch), samples)


@given(ragged(most_dims=1), st.sampled_from(["left", "right"]))
def test_packed_and_padded_convert_into_each_other(case, side):
    samples, (dim,) = case
    packed = Pack(dim=dim)(samples)
    assert_same(uncollate(packed), samples)
    assert_same(packed.to_padded(1).data, Pad(1, dims=dim)(samples).data)
    assert_same(Pad(dims=dim, side=side)(samples).to_packed().values, torch.cat(samples, dim))


@given(
    st.sampled_from([st.integers(-(2**63), 2**63 - 1), st.floats(-9, 9), st.booleans()]).flatmap(
        lambda number: st.lists(st.lists(number, max_size=5), min_size=1, max_size=5)
    )
)
def test_python_lists_give_what_their_tensors_give(lists):
    tensors = [torch.tensor(numbers) for numbers in lists]
    assert_same(Pad()(lists).data, Pad()(tensors).data)
    assert_same(Pack()(lists).values, Pack()(tensors).values)


@given(st.lists(st.tuples(st.sampled_from(DTYPES), st.integers(0, 3)), min_size=1), st.randoms())
def test_the_order_of_samples_changes_nothing_else(kinds, random):
    samples = [{"x": torch.ones(n, dtype=t), "y": torch.ones((), dtype=t)} for t, n in kinds]
    order = random.sample(range(len(samples)), len(samples))
    collate = Collate({"x": Pad()})
    straight = uncollate(collate(samples))
    assert_same(uncollate(collate([samples[i] for i in order])), [straight[i] for i in order])


@pytest.mark.parametrize(("workers", "context"), [(2, None), (1, "spawn")])
def test_workers_give_the_same_batch(workers, context):
    def sample(n):
        image = torch.rand(64, 10 * n, 20)
        images = dict.fromkeys(("padded", "packed", "resized"), image)
        return images | {"item": Item([1] * n, n), "words": ["a"] * n, "stacked": image[:, :10]}

    samples = [sample(n) for n in (3, 1, 2)]
    rules = {"padded": Pad(-1, dims=(1, 2)), "packed": Pack(dim=1), "resized": Resize(16)}
    collate = Collate(rules | {"item.ids": Pad(), "item.label": Stack(), "words": Pack(Keep())})
    batch = load(samples, collate, num_workers=workers, multiprocessing_context=context)
    expected = collate(samples)
    assert_same(batch["padded"].data, expected["padded"].data)
    assert_same(batch.pop("item").ids.data, expected.pop("item").ids.data)
    assert_same(uncollate(batch), uncollate(expected))


def is_shared_before_sending(samples):
    return Pad()(samples).data.is_shared(), Pack()(samples).values.is_shared()


def test_a_worker_writes_large_batches_straight_into_shared_memory():
    samples = [torch.ones(n, 10_000) for n in (2, 3)]
    assert list(load(samples, is_shared_before_sending, num_workers=1)) == [True, True]
    assert list(load(samples, is_shared_before_sending)) == [False, False]

"""A large batch's memory is used again, but never while anything can still see it."""

import pytest
import torch

from collatekit import Pad, memory

PAD = Pad(dims=(-2, -1))


def batch_of(value):
    return PAD([torch.full((4, 512, 8), value), torch.full((4, 8, 512), value)]).data  # 8 MiB


def test_a_dropped_batchs_memory_is_used_again_with_clean_padding():
    first = batch_of(1.0).fill_(torch.nan)  # as a model that works in place might leave it
    address = first.data_ptr()
    del first
    decoy = torch.empty(2, 4, 512, 512)  # would get the address, had it gone back to the system
    second = batch_of(2.0)
    assert second.data_ptr() == address != decoy.data_ptr()
    assert second.sum() == 2 * (2 * 4 * 512 * 8)


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x[1, 2], lambda x: x.detach(), lambda x: x.numpy()[0, :, :8]]
)
def test_a_view_that_is_kept_is_never_overwritten(keep):
    kept = keep(batch_of(1.0))
    for _ in range(3):
        batch_of(2.0)
    assert kept.max() == 1


def test_a_batch_that_only_autograd_holds_is_never_overwritten():
    weight = torch.ones((), requires_grad=True)
    loss = (weight * batch_of(1.0)).sum()
    batch_of(2.0)
    loss.backward()
    assert weight.grad == 2 * 4 * 512 * 8


def test_what_stays_allocated_is_bounded(monkeypatch):
    batches = [batch_of(1.0) for _ in range(5)]
    batches.clear()
    assert len(memory._spare) == 2
    memory._spare.clear()
    monkeypatch.setattr(memory, "REUSE_UP_TO_BYTES", 2**22)
    batch_of(1.0)
    assert not memory._spare

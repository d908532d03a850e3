"""Batches off the CPU. The meta device stands for a GPU that isn't CUDA."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from collatekit import Maybe, Pack, Packed, Pad, Stack, to_device
from collatekit._core.devices import send

SAMPLES = [torch.ones(2, 3), torch.ones(4, 3)]


@pytest.mark.parametrize("device", ["cuda", "cuda:1", "mps", "cpu"])
def test_copies_are_non_blocking_on_cuda_only(device, monkeypatch):
    padded, packed, asked = Pad()(SAMPLES), Pack()(SAMPLES), []

    def to(tensor, *_, non_blocking=False, **__):
        asked.append(non_blocking)
        return tensor

    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    send(padded.sizes, device)
    to_device(SAMPLES[0], device, non_blocking=True)
    padded.to(device, non_blocking=True)
    packed.to(device, non_blocking=True)
    assert asked == [device.startswith("cuda")] * 5


@pytest.mark.parametrize(
    "make",
    [
        lambda samples: Pack()(samples),
        lambda samples: Pack(Stack())(samples),
        lambda samples: Pack()(SAMPLES).with_values(torch.cat(samples)),
        lambda samples: Packed(torch.cat(samples), torch.tensor([0, 2, 6])),
        lambda samples: Pad()(samples).to_packed(),
    ],
)
def test_offsets_follow_the_values_to_their_device(make):
    batch = make([x.to("meta") for x in SAMPLES])
    assert {x.device.type for x in (batch.offsets, batch.batch_index, batch.positions)} == {"meta"}
    assert batch.mean().shape == batch.softmax().amax().shape == (2, 3)
    assert [len(sample) for sample in batch.unbind()] == [2, 4]
    assert batch.with_values(torch.ones(6)).sum().tolist() == [2, 4]  # and back to the CPU


def test_fake_cuda_tensors_are_packed_and_pooled():
    on_cpu = Pack()(SAMPLES)
    with FakeTensorMode(allow_non_fake_inputs=True):
        samples = [torch.ones(n, 3, device="cuda") for n in (2, 4)]
        for batch in (Pack()(samples), on_cpu.with_values(torch.cat(samples))):
            assert batch.offsets.is_cuda
            assert batch.mean().shape == (2, 3)


def test_offsets_follow_values_inside_another_rule():
    x = SAMPLES[0].to("meta")
    assert Maybe(Stack())([x, None]).offsets.is_meta
    assert Pack(Pad())([[x, x], [x]]).offsets.is_meta

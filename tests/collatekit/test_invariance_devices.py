"""What `check_invariance` does for a GPU, as far as that shows without one."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence

from collatekit import CollateError, check_invariance
from collatekit._core.restoring import keeping_random_state, random_states

SAMPLES = [torch.ones(2, 2), torch.ones(3, 2)]
MATMUL = torch.backends.cuda.matmul


@pytest.mark.parametrize(
    "allow_tf32",
    [
        lambda: torch.set_float32_matmul_precision("high"),
        lambda: setattr(MATMUL, "allow_tf32", True),
        lambda: setattr(MATMUL, "fp32_precision", "tf32"),
    ],
)
def test_cudnn_and_tf32_are_off_during_the_check_and_only_then(allow_tf32):
    seen = set()

    def forward(net, batch):
        seen.add((torch.backends.cudnn.enabled, MATMUL.allow_tf32))
        return net(batch)[0]

    try:
        allow_tf32()
        assert check_invariance(nn.LSTM(2, 2), SAMPLES, pad_sequence, forward=forward).ok
        assert (torch.backends.cudnn.enabled, MATMUL.fp32_precision) == (True, "tf32")
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {(False, False)}


def test_lengths_that_went_to_the_device_are_named():
    def forward(gru, batch):
        return gru(pack_padded_sequence(*batch, enforce_sorted=False))[1]

    def collate(samples):
        return pad_sequence(samples), torch.tensor(list(map(len, samples)))

    gru = nn.GRU(2, 2, device="meta").requires_grad_(False)
    with pytest.raises(CollateError, match=r"lengths on meta.*\nFix: pass it lengths.cpu\(\)"):
        check_invariance(gru, SAMPLES, collate, forward=forward)


@pytest.mark.parametrize("name", ["cuda:1", "mps:0"])
def test_the_generator_of_the_models_device_is_watched_and_put_back(name, monkeypatch):
    device = torch.device(name)
    states, module = {device: torch.tensor([1])}, torch.get_device_module(device)
    monkeypatch.setattr(module, "get_rng_state", states.__getitem__)
    monkeypatch.setattr(module, "set_rng_state", lambda state, at: states.update({at: state}))
    tensors = [SimpleNamespace(device=device)]

    before = random_states(tensors)
    with keeping_random_state(tensors):
        states[device] = torch.tensor([2])
        assert random_states(tensors) != before
    assert states[device].item() == 1

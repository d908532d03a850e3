"""A tensor on the meta device has no values, so a step that runs there reads none back."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from collatekit import Collate, Pack, Pad, attention, masked, to_device, uncollate
from collatekit._core import devices

from ..helpers import slow
from .helpers import NETS, PICTURES, Model, Net, sequences, tokens
from .test_compile import TRACED, flat

pytestmark = pytest.mark.filterwarnings("error:masked")


@pytest.fixture(autouse=True)
def meta_stands_for_cuda(monkeypatch):
    monkeypatch.setattr(devices, "NON_BLOCKING_DEVICES", ("meta",))


class Copies(TorchDispatchMode):
    """Whether each copy from the host blocks. An index that is left there is copied that way."""

    def __init__(self):
        super().__init__()
        self.blocking = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        given = [x for arg in args for x in (arg if isinstance(arg, list) else [arg])]
        on_host = any(isinstance(x, torch.Tensor) and x.is_cpu and x.dim() for x in given)
        if on_host and isinstance(result, torch.Tensor) and result.is_meta:
            self.blocking.append(not kwargs.get("non_blocking"))
        return result


def mixed(x):
    x = F.group_norm(F.avg_pool2d(x, 3, 2, 1, count_include_pad=False), 2).flip(2)
    x = torch.cat([x, x[:, :, -1:]], 2) / x.shape[3] ** 0.5
    return x.flatten(2).softmax(-1).amax(-1).sum() + x.sum() / x.numel() + x.var()


def recurrent(self, x):
    output, last = self.rnn(x)
    return output[:, -1] + last[0]


MODELS = NETS | {
    "other rules": (lambda: nn.Sequential(nn.Conv2d(3, 4, 1), Net(mixed)), *PICTURES),
    "gru": (
        lambda: Model(recurrent, rnn=nn.GRU(4, 4, batch_first=True)),
        lambda seed: sequences(),
        Pad(side="left"),
    ),
}


def train_on_meta(model, batch):
    model, batch = model.double().to("meta"), batch.to("meta")
    with Copies() as copies:
        sum(x.sum() for x in flat(model(batch)) if x.requires_grad).backward()
    assert next(model.parameters()).grad.is_meta
    return copies.blocking


@pytest.mark.parametrize("name", MODELS)
def test_a_training_step_reads_nothing_back_and_no_copy_blocks(name):
    build, draw, collate = MODELS[name]
    assert set(train_on_meta(masked(build()), collate(draw(0)))) == {False}


@pytest.mark.parametrize(
    "name", ["transformer", *slow("resnet", "bilinear u-net", "u-net that pads")]
)
def test_a_traced_step_sends_only_the_sizes(name):
    build, draw, collate = MODELS[name]
    model = masked(build().double().to("meta"), compile=TRACED)
    model(collate(draw(0)).to("meta"))
    assert train_on_meta(model, collate(draw(1))) == [False, False]  # whole numbers, and others


def test_a_batchs_own_methods_read_nothing_back():
    samples = [{"a": x, "b": x, "c": y} for x, y in zip(sequences(), tokens(), strict=True)]
    batch = to_device(Collate({"a": Pad(), "b": Pack(), "c": Pad(side="left")})(samples), "meta")
    padded, packed = batch["a"], batch["b"]
    with Copies() as copies:
        for x in (padded, packed, padded.to_packed(), packed.to_padded(), batch["c"].to_packed()):
            assert [len(sample) for sample in x.softmax().unbind()] == [5, 2, 7, 4]
            assert len(x.sum()) == len(x.mean()) == len(x.amax()) == 4
        assert padded.lengths.tolist() == [5, 2, 7, 4]
        assert padded.mask.shape == padded.broadcast_mask.shape[:2] == (4, 7)
        assert packed.batch_index.shape == packed.positions.shape == (18,)
        heads = packed.with_values(packed.values[:, None])
        assert attention(heads, heads, heads).values.shape == (18, 1, 4)
        assert len(uncollate(batch)) == 4
    assert set(copies.blocking) == {False}

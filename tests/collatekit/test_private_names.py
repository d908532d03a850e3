"""Collating works on a torch that has renamed its private names."""

import subprocess
import sys

import pytest
import torch

from collatekit import Pad, Padded

from .helpers import load, slow

WITHOUT_PRIVATE_NAMES = """
import sys
import torch

del torch._C.DisableTorchFunction, torch._C._are_functorch_transforms_active
{renaming}

from collatekit import Collate, Pack, Pad

class Subclass(torch.Tensor):
    pass

samples = [dict(a=torch.ones(n).as_subclass(Subclass), b=[1] * n, name="x") for n in (1, 2)]
batch = Collate(dict(a=Pad(), b=Pack()))(samples)
print(type(batch["a"].data).__name__, batch["a"].mask.tolist(), batch["b"].sum().tolist())
"""


@pytest.mark.parametrize(
    "renaming",
    [
        "del torch.utils._pytree; sys.modules['torch.utils._pytree'] = None",
        *slow("del torch.utils._pytree.register_pytree_node"),
    ],
)
def test_the_import_and_the_rules_need_no_private_name(renaming):
    script = WITHOUT_PRIVATE_NAMES.format(renaming=renaming)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout.strip() == "Tensor [[True, False], [True, True]] [1, 2]", result.stderr


def test_a_worker_pads_without_the_private_way_to_shared_memory(monkeypatch):
    monkeypatch.setattr(torch.UntypedStorage, "_new_shared", None, raising=False)
    monkeypatch.setattr("collatekit._core.assemble.get_worker_info", object)
    batch = load([torch.ones(50_000), torch.ones(7)], Pad())
    assert batch.data.sum(1).tolist() == [50_000, 7]
    assert not batch.data.is_shared()


def test_a_mask_is_right_inside_torch_funcs_transforms():
    batch = Pad(9.0)([[1.0, 2.0], [3.0]])

    def total(data, sizes=batch.sizes):
        return (data * Padded(data, sizes).mask).sum()

    assert torch.func.grad(total)(batch.data).tolist() == [[1, 1], [1, 0]]
    assert torch.func.functionalize(total)(batch.data, batch.sizes) == 6
    assert torch.vmap(total)(batch.data[:, None], batch.sizes[:, None]).tolist() == [3, 3]

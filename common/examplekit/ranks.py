"""The processes of a `torchrun` launch. With one process, every function here does nothing."""

import os
import sys
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .errors import UserError

Value = TypeVar("Value")


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "LOCAL_RANK" in os.environ


def join(device: torch.device) -> torch.device:
    """Join the other ranks, and return this one's device."""
    if not is_launched():
        return device
    if device.type != "cpu":
        here = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        devices = torch.accelerator.device_count() if device.index is None else 1
        if here > devices or device.type == "mps":
            raise UserError(
                f"{here} processes on this machine can't share {devices} {device} device(s), and "
                "mps can't be used by several at all. Lower --nproc-per-node, or use --device cpu."
            )
        if device.index is None:
            device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device))
    if rank():
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    return device


def leave() -> None:
    if count() > 1:
        dist.barrier()
        dist.destroy_process_group()


def count() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if count() > 1 else 0


def gather(value: Value) -> list[Value]:
    """Every rank's value, on every rank. No rank goes on before all have come here."""
    if count() == 1:
        return [value]
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value)
    return values


def add_up(values: torch.Tensor) -> torch.Tensor:
    if count() > 1:
        dist.all_reduce(values)
    return values


def add_up_gradients(model: torch.nn.Module) -> None:
    """In one exchange per step, however many backward passes each rank has made."""
    if count() == 1:
        return
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    own = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
    joined = torch.cat([gradient.flatten() for gradient in own])
    dist.all_reduce(joined)
    for parameter, total in zip(trained, joined.split([p.numel() for p in trained]), strict=True):
        parameter.grad = torch.empty_like(parameter).copy_(total.view_as(parameter))


def copy_from_first(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors if count() > 1 else ():
        dist.broadcast(tensor.detach(), 0)

"""Refuse to plan for one process inside a group of several."""

import os

import torch.distributed as dist
from torch.utils.data import get_worker_info

from .sizes import check_integer


def process_count() -> int:
    """How many processes train together, which is 1 outside a process group."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    if get_worker_info():  # a spawned worker has no group, only its launcher's variables
        return int(os.environ.get("WORLD_SIZE", "1"))
    return 1


def as_share(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and the world size, checked. Left out, they are those of a single process."""
    rank = 0 if rank is None else rank
    world_size = 1 if world_size is None else world_size
    check_integer("world_size", world_size, 1)
    check_integer("rank", rank, 0)
    if rank >= world_size:
        raise ValueError(f"rank must be below world_size={world_size}, not {rank}.")
    return rank, world_size


def require_one_process(owner: object) -> None:
    """For what was given no rank. It isn't detected, since Accelerate may shard a loader again."""
    if (count := process_count()) > 1:
        raise ValueError(
            f"{type(owner).__name__} needs rank= and world_size= in a group of {count} processes. "
            "Without them, every process would get the same batches.\n"
            "Fix: pass rank=torch.distributed.get_rank() and "
            "world_size=torch.distributed.get_world_size(), and then don't prepare() the loader "
            "with Accelerate. If something else shards the data or the batches, or this process "
            "should read them all, pass rank=0, world_size=1."
        )

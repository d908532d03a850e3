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


class Ranked:
    """What takes one rank's share of the batches."""

    # For one that was pickled without them.
    rank, world_size = 0, 1
    _rank_is_given = True

    def _set_rank(self, rank: int | None, world_size: int | None) -> None:
        """Left out, they are those of a single process."""
        self._rank_is_given = rank is not None and world_size is not None
        self._require_rank_in_a_group()
        self.rank = 0 if rank is None else rank
        self.world_size = 1 if world_size is None else world_size
        check_integer("world_size", self.world_size, 1)
        check_integer("rank", self.rank, 0)
        if self.rank >= self.world_size:
            raise ValueError(f"rank must be below world_size={self.world_size}, not {rank}.")

    def _require_rank_in_a_group(self) -> None:
        """The rank isn't detected, since Accelerate may shard a loader again."""
        if not self._rank_is_given and (count := process_count()) > 1:
            raise ValueError(
                f"{type(self).__name__} needs rank= and world_size= in a group of {count} "
                "processes. Without them, every process would get the same batches.\n"
                "Fix: pass rank=torch.distributed.get_rank() and "
                "world_size=torch.distributed.get_world_size(), and then don't prepare() the "
                "loader with Accelerate. If something else shards the data or the batches, or this "
                "process should read them all, pass rank=0, world_size=1."
            )

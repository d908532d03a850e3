"""Run by torchrun: the samplers and `MicroBatches` inside a real process group."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from collatekit import (
    BucketBatchSampler,
    BucketStream,
    MicroBatches,
    PackBatchSampler,
    Pad,
    diagnose,
    predict,
)

# The even samples are long, so a budget would give rank 0 more parts than rank 1.
SIZES = [3 + index if index % 2 == 0 else 2 for index in range(26)]
DATASET = [torch.full((size, 1), index / 26) for index, size in enumerate(SIZES)]
USES = {
    "bucket": (lambda **share: BucketBatchSampler(SIZES, budget=60, **share), list),
    "pack": (lambda **share: PackBatchSampler(SIZES, budget=60, **share), list),
    "stream": (
        lambda **share: BucketStream(range(26), SIZES.__getitem__, budget=60, **share),
        list,
    ),
    "micro": (lambda: MicroBatches(Pad(), len, budget=60), lambda split: split(DATASET)),
}


def new_model():
    torch.manual_seed(0)
    return nn.Linear(1, 1)


def losses(model, batch):
    return (model(batch.mean()) - 1).square()


def train_in_parts():
    """The manual's loop, which synchronises in every backward pass."""
    model = nn.parallel.DistributedDataParallel(new_model())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sampler, split = DistributedSampler(DATASET, shuffle=False), MicroBatches(Pad(), len, parts=3)
    for parts in DataLoader(DATASET, 6, sampler=sampler, collate_fn=split, num_workers=1):
        count = sum(len(part) for part in parts)
        optimizer.zero_grad()
        for part in parts:
            (losses(model, part).sum() / count).backward()
        optimizer.step()
    return [parameter.item() for parameter in model.parameters()]


def error_of(function, *arguments, **options):
    try:
        function(*arguments, **options)
    except ValueError as error:
        return str(error)
    return ""


if __name__ == "__main__":
    made_early = {name: make() for name, (make, _) in USES.items()}
    dist.init_process_group("gloo")
    seen = {"weights": train_in_parts()}
    for name, (make, use) in USES.items():
        seen[name] = {"errors": [error_of(make), error_of(use, made_early[name])]}
        if name != "micro":
            seen[name]["errors"] += [error_of(make, rank=0), error_of(make, world_size=2)]
            seen[name]["share"] = list(make(rank=dist.get_rank(), world_size=2))
            seen[name]["whole"] = list(make(rank=0, world_size=1))
    spawning = DataLoader(
        made_early["stream"], None, num_workers=1, multiprocessing_context="spawn"
    )
    seen["stream"]["errors"].append(error_of(list, spawning))
    seen["predicted"] = len(predict(nn.Identity(), DATASET, Pad(), forward=lambda _, x: x.mean()))
    seen["problems"] = len(diagnose(DataLoader(DATASET, 4, collate_fn=Pad())).problems)
    Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.destroy_process_group()

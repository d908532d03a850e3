"""Run by torchrun: the examples' own `main`, with what each rank does written down."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest
import torch

from examplekit import loop, ranks, run_folder

folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
seen = {}
batches, save = loop.Training.batches, run_folder.save_checkpoint


def recording_batches(training, loader):
    parts = []
    for part in batches(training, loader):
        weights = {name: value.clone() for name, value in training.model.state_dict().items()}
        steps = training.progress.steps
        parts.append(part)
        yield part
        if training.progress.steps > steps:
            gradients = [parameter.grad.clone() for parameter in training.model.parameters()]
            seen[name]["steps"].append({"weights": weights, "parts": parts, "gradients": gradients})
            parts = []


def recording_save(*arguments):
    seen[name]["saves"] += 1
    save(*arguments)


loop.Training.batches, run_folder.save_checkpoint = recording_batches, recording_save
leave, ranks.leave = ranks.leave, torch.distributed.barrier  # one group serves all the runs
for name, (example, argv) in json.loads((folder / "runs.json").read_text()).items():
    seen[name] = {"steps": [], "saves": 0}
    with pytest.MonkeyPatch.context() as patch:
        if name.endswith("no dropout"):
            patch.setattr(torch.nn.functional, "dropout", lambda x, *_: x)
        importlib.import_module(f"{example}.fixed").main(argv)
    seen[name]["count"] = len(seen[name]["steps"])
    del seen[name]["steps"][2:]
leave()
torch.save(seen, folder / f"rank{rank}.pt")

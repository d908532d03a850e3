import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import torch

EXAMPLES = ["image_variable_size", "seq2seq_translation", "sparse_tuples"]
ROOT = Path(__file__).parent.parent
TOLERANCE = {"rtol": 0, "atol": 1e-10}


def command(*words, cwd=None):
    """Run `python -m ...` for real."""
    argv = [sys.executable, "-m", *map(str, words)]
    return subprocess.run(argv, cwd=cwd, capture_output=True, encoding="utf-8", timeout=600)


def flags(*words):
    return [str(word) for word in words]


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def losses_of(folder):
    with (folder / "history.csv").open() as file:
        return [float(row["train_loss"]) for row in csv.DictReader(file)]


def checkpoint_of(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)


def assert_batch_invariant(model, together, alone):
    """Each sample's output, and the gradient that it alone causes, is the same both ways."""
    parameters = list(model.parameters())
    for in_batch, by_itself in zip(together, alone, strict=True):
        torch.testing.assert_close(in_batch, by_itself, **TOLERANCE)
        direction = torch.randn_like(by_itself)
        gradients = [
            torch.autograd.grad((output * direction).sum(), parameters, retain_graph=True)
            for output in (in_batch, by_itself)
        ]
        torch.testing.assert_close(*gradients, **TOLERANCE)


def run_pasted(example, folder, program):
    """Run `program` beside copies of collate.py and model.py, with the project out of reach."""
    for name in ("collate.py", "model.py"):
        shutil.copy(ROOT / example / name, folder)
    blocked = [*EXAMPLES, "collatekit", "examplekit", "pandas", "torchvision"]
    preamble = f"import sys; sys.modules.update(dict.fromkeys({blocked}))\n"
    output = subprocess.check_output([sys.executable, "-c", preamble + program], cwd=folder)
    return json.loads(output)

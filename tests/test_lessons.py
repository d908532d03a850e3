"""Each folder is a lesson: `minimal.py` stands alone, and `fixed.py` shows its loop and learns."""

import ast
import importlib
import inspect
import re
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from collatekit import BucketBatchSampler
from examplekit import Training

from .helpers import EXAMPLES, ROOT, flags, metrics_of

IMAGES, SENTENCES, RECORDS = EXAMPLES
each_example = pytest.mark.parametrize("example", EXAMPLES)

# A change to minimal.py's model by which a batch mate gets into a sample's result.
LEAKS = {
    IMAGES: ("self.first(images).relu() * mask", "self.first(images).relu()"),
    SENTENCES: ("pack_padded_sequence(source, lengths, enforce_sorted=False)", "source"),
    RECORDS: ('batch["weights"])', 'batch["weights"] / batch["weights"].max())'),
}
# The built-in data cut short, and by how much the first score must beat the baseline's.
SHORT_RUNS = {
    IMAGES: (["--limit", 320], 0.25),
    SENTENCES: (["--limit", 800], 25),
    RECORDS: (["--limit", 1500], 0.25),
}


def source_of(example, name):
    return (ROOT / example / name).read_text("utf-8")


def imported_by(source):
    nodes = list(ast.walk(ast.parse(source)))
    modules = [alias.name for n in nodes if isinstance(n, ast.Import) for alias in n.names]
    modules += [n.module or "" for n in nodes if isinstance(n, ast.ImportFrom)]
    return [m for m in modules if m.split(".")[0] not in sys.stdlib_module_names]


@each_example
def test_minimal_learns_and_proves_itself_alone_in_an_empty_folder(example, tmp_path):
    shutil.copy(ROOT / example / "minimal.py", tmp_path)
    output = subprocess.check_output([sys.executable, "minimal.py"], cwd=tmp_path, text=True)
    score, baseline = map(
        float, re.search(r"held-out.*: (\S+), baseline.*: (\S+)", output).groups()
    )
    assert score < baseline / 2 if example == RECORDS else score > 0.9 > 0.6 > baseline
    assert output.endswith("the same result alone and in a batch.\n")


@each_example
def test_minimals_proof_fails_when_the_model_leaks(example):
    source = source_of(example, "minimal.py")
    assert source.count(LEAKS[example][0]) == 1
    leaking = re.sub(r"epoch in range\(1, \d+\)", "epoch in [1]", source.replace(*LEAKS[example]))
    with pytest.raises(AssertionError, match="Tensor-likes are not close"):
        exec(leaking, {"__name__": "__main__"})


@each_example
def test_the_files_to_paste_are_short_and_import_only_torch(example):
    for name, allowed in [("minimal.py", {"numpy"}), ("collate.py", set()), ("model.py", set())]:
        source = source_of(example, name)
        assert {module.split(".")[0] for module in imported_by(source)} - allowed == {"torch"}
        assert len(source.splitlines()) <= 120


@each_example
def test_minimal_repeats_collate_to_the_letter(example):
    name = "Collater" if example == SENTENCES else "collate"
    modules = [importlib.import_module(f"{example}.{part}") for part in ("minimal", "collate")]
    first, second = (inspect.getsource(getattr(module, name)) for module in modules)
    assert first == second


@pytest.mark.parametrize(
    "example", [*(pytest.param(e, marks=pytest.mark.slow) for e in (IMAGES, SENTENCES)), RECORDS]
)
def test_a_default_run_is_all_in_fixed_py_and_beats_its_baseline(example, tmp_path, monkeypatch):
    callers, loaders = defaultdict(set), []

    def watch(owner, name):
        original = getattr(owner, name)

        def watched(self, *args, **named):
            file = Path(inspect.currentframe().f_back.f_code.co_filename)
            callers[owner].add(f"{file.parent.name}/{file.name}")
            if owner is Training:
                loaders.append(args[0])
            return original(self, *args, **named)

        monkeypatch.setattr(owner, name, watched)

    watch(BucketBatchSampler, "__init__")
    watch(DataLoader, "__init__")
    watch(torch.optim.AdamW, "__init__")
    watch(torch.Tensor, "backward")
    watch(Training, "batches")
    options, margin = SHORT_RUNS[example]
    importlib.import_module(f"{example}.fixed").main(flags(*options, "--out", tmp_path))

    assert f"{example}/fixed.py" in callers.pop(DataLoader)  # an evaluation makes its own too
    assert list(callers.values()) == [{f"{example}/fixed.py"}] * 4
    assert {loader.collate_fn.__module__ for loader in loaders} == {f"{example}.collate"}
    metrics = metrics_of(tmp_path)
    name = next(iter(metrics["test"]))
    assert metrics["test"][name] > max(metrics["baseline"][name], 0) + margin

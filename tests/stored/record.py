"""Record what this release stores, for later ones to open: `python -m tests.stored.record DIR`.

A checkpoint takes megabytes, so its large tensors are kept as shapes and filled by a formula.
"""

import contextlib
import importlib
import io
import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import torch

from collatekit import BucketBatchSampler
from tests.helpers import EXAMPLES, checkpoint_of, flags

SIZES = [(5 + 7 * n % 23, 3 + 5 * n % 17) for n in range(40)]
SAMPLERS = {
    "lengths": {"sizes": [size[0] for size in SIZES], "batch_size": 6},
    "lengths, budget": {"sizes": [size[0] for size in SIZES], "budget": 90},
    "images": {"sizes": SIZES, "batch_size": 6, "seed": 3, "drop_last": True},
    "images, budget, ranks": {"sizes": SIZES, "budget": 900, "rank": 1, "world_size": 2},
}


def wave(name, shape):
    steps = np.arange(np.prod(shape, dtype=int)) + zlib.crc32(name.encode()) % 1000
    return (steps * steps % 1009 / 1009 - 0.5).astype(np.float32).reshape(shape)


def write_data(example, folder):
    """Synthetic training data that is the same everywhere, and inputs to predict from."""
    if example == "image_variable_size":
        files = [folder / f"data/{n % 5}/{n}.npy" for n in range(20)]
        for file, size in zip(files, SIZES, strict=False):
            file.parent.mkdir(parents=True, exist_ok=True)
            np.save(file, wave(file.name, (*size, 2)))
        return folder / "data", files
    if example == "seq2seq_translation":
        pairs = [(f"call {n % 4}" + " now" * (n % 3), f"{n % 4} ko bulao") for n in range(20)]
        file, lines = folder / "pairs.csv", map(",".join, [("English", "Hinglish"), *pairs])
        file.write_bytes("\n".join(lines).encode())
        return file, ["call 1", "call Asha now"]
    lines = [f"{n} " + " ".join(f"{i}:{i + n % 3 + 1}" for i in range(n % 7)) for n in range(20)]
    file = folder / "records.svm"
    file.write_bytes("\n".join(lines).encode())
    return file, [file]


def outline(value):
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.numel() > 8:
            return {"$shape": list(value.shape)}
        return {"$values": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, dict):
        return {"$dict": [[key, outline(part)] for key, part in value.items()]}
    if isinstance(value, tuple):
        return {"$tuple": list(map(outline, value))}
    return list(map(outline, value)) if isinstance(value, list) else value


def fill(value, name=""):
    match value:
        case {"$shape": shape}:
            # The translator's output layer and its embedding are one tensor.
            tensor = torch.from_numpy(wave(name.replace("output.", "embedding."), shape))
            if "embedding" in name or "output." in name:
                tensor *= 0.1  # or the translator saturates, and says nothing
            return tensor.abs() if name.endswith("exp_avg_sq") else tensor
        case {"$values": values, "dtype": dtype}:
            return torch.tensor(values, dtype=getattr(torch, dtype))
        case {"$dict": items}:
            return {key: fill(part, f"{name}.{key}") for key, part in items}
        case {"$tuple": parts}:
            return tuple(fill(parts, name))
        case list():
            return [fill(part, name) for part in value]
    return value


def output_of(module, *words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        importlib.import_module(module).main(flags(*words))
    return output.getvalue().splitlines()


def record_run(example, folder):
    data, inputs = write_data(example, folder)
    output_of(f"{example}.fixed", "--data", data, "--epochs", 1, "--batch-size", 4, "--out", folder)
    checkpoint = checkpoint_of(folder)
    checkpoint["args"]["data"] = data.name
    stored = outline(checkpoint)
    torch.save(fill(stored), folder / "checkpoint.pt")
    predictions = output_of(f"{example}.predict", "--run", folder, *inputs)
    return {"checkpoint": stored, "predictions": predictions}


def record_sampler(options):
    sampler = BucketBatchSampler(**options)
    sampler.set_epoch(2)
    batches = iter(sampler)
    next(batches), next(batches)
    return {"state": sampler.state_dict(), "rest": list(batches)}


def main(out):
    out.mkdir()
    records = {"sampler": {name: record_sampler(options) for name, options in SAMPLERS.items()}}
    for example in EXAMPLES:
        with tempfile.TemporaryDirectory() as folder:
            records[example] = record_run(example, Path(folder))
    for name, record in records.items():
        (out / f"{name}.json").write_text(json.dumps(record, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Pickle what users pickle, for later releases to load: `python -m tests.stored.pickles DIR`."""

import pickle
import sys
from functools import partial
from pathlib import Path

import torch

from collatekit import BucketBatchSampler, Collate, Keep, MicroBatches, Pack, Pad, Resize, Stack
from image_variable_size import strategies as images
from seq2seq_translation import strategies as sentences
from seq2seq_translation.collate import Collater
from sparse_tuples import strategies as records
from sparse_tuples.collate import collate as records_collate

from .pickled_objects import OBJECTS


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32).view(shape)


NESTED = [
    {
        "ids": list(range(1, n + 1)),
        "image": ramp(2, n, 4 - n),
        "thumbnail": ramp(1, n, 2),
        "meta": {"name": f"sample {n}", "tags": ["a", "b", "c"][:n], "path": Path(str(n)).parts},
        "sentences": [[7] * (k + 1) for k in range(n)],
        "objects": [{"class": k} for k in range(n)],
        "weights": [0.5] * n,
        "label": n,
    }
    for n in (3, 1, 2)
]
NESTED_RULES = {
    "ids": Pad(-100, side="left", multiple_of=2),
    "image": Pad(dims=(-2, -1)),
    "thumbnail": Resize(2, mode="nearest"),
    "meta.tags": Pack(Keep()),
    ("meta", "path"): Keep(),
    "sentences": Pack(Pad()),
    "objects": Pack(Collate()),
    "weights": Pack(dtype=torch.float64),
    "label": Stack(torch.int32),
}
IMAGES = [{"x": ramp(2, 2, 3), "y": 0}, {"x": ramp(3, 1, 3), "y": 1}]
PAIRS = [{"input": ramp(1, n).long(), "output": ramp(1, 5 - n).long()} for n in (1, 3)]
RECORDS = [((n, 9, list(range(n)), 0.5, [0.25] * n), [1.0, n]) for n in (2, 0, 3)]

SENTENCES = Collate({"input": sentences.squeeze_and_pad, "output": sentences.squeeze_and_pad})

# Each collate function, and samples for it.
COLLATES = {
    "nested": (Collate(NESTED_RULES, skip_none=True), [None, *NESTED]),
    "one-rule": (Pad(size=4), [[1, 2], [3]]),
    "images-pad": (Collate({"x": partial(images.padded, shapes=None)}), IMAGES),
    "images-resize": (Collate({"x": partial(images.resized, size=2)}), IMAGES[:1]),
    "images-per-sample": (Collate({"x": images.channels_first}), IMAGES),
    "sentences": (SENTENCES, PAIRS),
    "sentences-in-parts": (
        MicroBatches(SENTENCES, sentences.lengths_of, budget=5, cost=sum),
        PAIRS,
    ),
    "sentences-plain": (Collater(0), PAIRS),
    "records": (records.make_collate("pack"), RECORDS),
    "records-plain": (records_collate, RECORDS),
}


def main(out):
    out.mkdir(parents=True)
    for name, (collate, samples) in COLLATES.items():
        batch = collate(samples)  # first, so that whatever the collate caches is pickled too
        (out / f"{name}.pickle").write_bytes(pickle.dumps((collate, batch)))
    sampler = BucketBatchSampler([5, 1, 9, 2, 7, 3, 3, 8], budget=16)
    list(sampler)
    (out / "sampler.pickle").write_bytes(pickle.dumps((pickle.dumps(sampler), list(sampler))))
    torch.save(Pack(Pad())([sample["sentences"] for sample in NESTED]), out / "batch.pt")
    torch.save(Collate(NESTED_RULES)(NESTED), out / "batch-with-text.pt")
    for name, (make, use) in OBJECTS.items():
        made = make()
        (out / f"{name}.pickle").write_bytes(pickle.dumps((pickle.dumps(made), use(made))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

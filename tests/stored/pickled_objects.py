"""The other public objects. `pickles.py` stores each of them with what it then gives."""

import torch
from torch import nn

import collatekit
from collatekit import Collate, Pad

SENTENCES = [[5, 6, 7], [8], [9, 4], [1, 2, 3, 4, 5], [6, 6]]


def make_masked(**options):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Conv2d(1, 2, 3, padding=1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    wrapper = collatekit.masked(net, **options)
    run_masked(wrapper)  # so that whatever the wrapper learns is pickled too
    return wrapper


def run_masked(wrapper):
    return wrapper(Pad(dims=(-2, -1))([torch.ones(1, 2, 5), torch.ones(1, 4, 3)]))


def half_used(sampler):
    next(iter(sampler))
    return sampler


def make_arrow_dataset():
    import pyarrow

    from collatekit.arrow import ArrowDataset

    return ArrowDataset(pyarrow.table({"ids": SENTENCES}))


def make_packed_collator():
    from transformers import AutoModelForCausalLM, LlamaConfig

    from collatekit.hf import PackedCollator

    config = LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return PackedCollator(AutoModelForCausalLM.from_config(config))


def pack_documents(collator):
    batch = collator([{"input_ids": ids} for ids in SENTENCES])
    return [batch[key] for key in ("input_ids", "position_ids", "labels")]


def make_report():
    samples = [torch.ones(2), torch.ones(5)]
    return collatekit.check_invariance(
        nn.Identity(), samples, Pad(), forward=lambda _, batch: batch.data.mean(1)
    )


def read_diagnosis(diagnosis):
    problems = [(problem.field, problem.indices) for problem in diagnosis.problems]
    paths = [field.path for field in diagnosis.fields]
    batch = diagnosis.collate([{"ids": ids} for ids in SENTENCES])
    return problems, paths, batch["ids"].data, "Read all 3 samples" in repr(diagnosis)


def read_error(error):
    return type(error).__name__, str(error)


# How to make each object, and how to use it.
OBJECTS = {
    "masked": (make_masked, run_masked),
    "masked-alone": (lambda: make_masked(alone=nn.Conv2d), run_masked),
    "masked-compiled": (lambda: make_masked(compile={"backend": "eager"}), run_masked),
    "sampler-with-shapes": (
        lambda: half_used(collatekit.BucketBatchSampler([5, 1, 9, 2, 7], batch_size=2, shapes=2)),
        lambda sampler: (list(sampler), sampler.shapes),
    ),
    "pack-sampler": (
        lambda: half_used(collatekit.PackBatchSampler([5, 1, 9, 2, 7, 3], budget=10)),
        list,
    ),
    "stream": (lambda: half_used(collatekit.BucketStream(SENTENCES, len, batch_size=2)), list),
    "micro-batches": (
        lambda: collatekit.MicroBatches(Pad(), len, budget=6),
        lambda split: [part.data for part in split(SENTENCES)],
    ),
    "arrow-dataset": (
        make_arrow_dataset,
        lambda dataset: Collate({"ids": Pad()})(dataset.__getitems__([3, 1]))["ids"].data,
    ),
    "packed-collator": (make_packed_collator, pack_documents),
    "report": (make_report, lambda report: (report.ok, report.layer, report.unseen, repr(report))),
    "diagnosis": (
        lambda: collatekit.diagnose([{"ids": [1, 2]}, {"ids": [3]}, {"ids": "text"}]),
        read_diagnosis,
    ),
    "error": (lambda: collatekit.CollateError("a misfit"), read_error),
    "refusal": (lambda: collatekit.UnsupportedOperation("a refusal"), read_error),
}

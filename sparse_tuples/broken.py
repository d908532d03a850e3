"""Every way in which batching sparse tuple records fails, run for real."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from examplekit.cases import Cases, Mismatch, run_cases
from examplekit.errors import run_command
from sparse_tuples.data.readers import ReaderArgs, read_file
from sparse_tuples.data.records import Record
from sparse_tuples.data.synthetic import synthetic_splits

CASES = Cases()


def six_records() -> Any:
    """A list of records with 5, 7, 8, 9, 9 and 10 ids, which serves as a dataset."""
    path = Path(__file__).with_name("six_records.txt")
    return [record for _, record in read_file(path, ReaderArgs())]


@CASES.add(
    raises="each element in list of batch should be of equal size",
    cause="The default collate takes a list for a record with fixed fields, and zips the id lists.",
    fix="Join the ids end to end and keep offsets, as collate.py does.",
)
def default_collate() -> None:
    """A DataLoader with no collate_fn."""
    next(iter(DataLoader(six_records(), batch_size=6)))


@CASES.add(
    raises="stack expects each tensor to be equal size",
    cause="Each input's first dim varies, and stacking needs every dim to be equal.",
    fix="Pack each input on its own: torch.cat and offsets, or Collate({0: Pack(), 1: Pack()}).",
)
def two_inputs() -> None:
    """Two inputs of shape [n, D], each with its own n."""
    samples: Any = [(torch.ones(3, 4), torch.ones(7, 2)), (torch.ones(5, 4), torch.ones(2, 2))]
    next(iter(DataLoader(samples, batch_size=2)))


@CASES.add(
    raises="expected Tensor as element 0 in argument 0, but got tuple",
    cause="Grouping makes the sizes equal, but a record is still a tuple, and torch.stack takes "
    "tensors. (The question gave no traceback; this is our reading of it.)",
    fix="Stack field by field, as --strategy same-size does.",
)
def stack_tuples() -> None:
    """torch.stack on a group of records of the same size."""
    group = [features for features, _ in six_records() if features[0] == 9]
    torch.stack(group)


@CASES.add(
    raises="must have the same dtype",
    cause="NumPy arrays are float64 and stay so in a batch, and layers are float32.",
    fix="Name the dtype when you collate: torch.tensor(..., dtype=torch.float32), or Stack(dtype).",
)
def float64() -> None:
    """float64 arrays meet a float32 layer."""
    (_, _, _, _, weights), _ = next(iter(DataLoader(six_records()[3:5], batch_size=2)))
    nn.Linear(9, 1)(weights)


@CASES.add(
    cause="The default collate zips lists position by position: 9 tensors of 2, not 2 of 9.",
    fix="Make each id list a tensor before batching. collatekit never transposes a list.",
)
def transposed() -> Mismatch:
    """Id lists of equal length come out transposed."""
    records = six_records()[3:5]  # 9 ids each
    (_, _, ids, _, _), _ = next(iter(DataLoader(records, batch_size=2)))
    return Mismatch(wrong=ids[0], right=torch.tensor(records[0][0][2]))  # the first record's ids


@CASES.add(
    cause="The mean divides by the padded length, and takes in the embedding of the pad id.",
    fix="Pack into nn.EmbeddingBag, or mask the padding and divide by the real length.",
)
def padded_mean() -> Mismatch:
    """A mean counts the padding."""
    ids = [torch.tensor(features[2]) for features, _ in six_records()]
    embedding = nn.Embedding(7000, 3)
    in_batch = embedding(pad_sequence(ids, batch_first=True)).mean(1)
    alone = embedding(ids[0]).mean(0)
    return Mismatch(wrong=in_batch[0], right=alone)


def storage_bytes(records: list[Record]) -> dict[str, int]:
    """What the records take as one batch, with int64 ids and offsets and float32 weights."""
    ids = [features[2] for features, _ in records]
    return {
        "dense": len(ids) * (max(max(row, default=0) for row in ids) + 1) * 4,
        "padded": len(ids) * max(map(len, ids)) * (8 + 4 + 1),  # and a bool mask
        "packed": sum(map(len, ids)) * (8 + 4) + (len(ids) + 1) * 8,
    }


def show_storage() -> None:
    print(f"=== what each form costs, in bytes\n{'':28}{'dense':>20}{'padded':>12}{'packed':>10}")
    synthetic = synthetic_splits()["train"]
    for name, records in (("the six records", six_records()), ("synthetic records", synthetic)):
        dense, padded, packed = storage_bytes(records).values()
        label = name if len(records) == 6 else f"{len(records):,} {name}"
        print(f"  {label:26}{dense:20,}{padded:12,}{packed:10,}")
    print()


if __name__ == "__main__":
    run_command(lambda: run_cases(CASES, epilogue=show_storage))

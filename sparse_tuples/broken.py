"""Every way in which batching sparse tuple records fails, each beside its fix.

python -m sparse_tuples.broken              runs them all
python -m sparse_tuples.broken transposed   runs one; --list names them

A record is ((count, span, [ids], entropy, array(weights)), array(target)).
Each case is checked: it must fail as it says, and `fixed` must equal `right`.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from examplekit.cases import Cases, Values, fails, run_cases
from examplekit.errors import run_command
from sparse_tuples.collate import collate
from sparse_tuples.data.readers import ReaderArgs, read_file
from sparse_tuples.data.records import Record
from sparse_tuples.data.synthetic import synthetic_splits

CASES = Cases()


def six_records() -> Any:
    """A list of records with 5, 7, 8, 9, 9 and 10 ids, which serves as a dataset."""
    path = Path(__file__).with_name("six_records.txt")
    return [record for _, record in read_file(path, ReaderArgs())]


def ids_of(record: Record) -> Tensor:
    (_, _, ids, _, _), _ = record
    return torch.tensor(ids)


@CASES.add(raises="each element in list of batch should be of equal size")
def default_collate() -> Values:
    """A DataLoader with no collate_fn."""
    records = six_records()
    with fails():
        next(iter(DataLoader(records, batch_size=6)))

    # Cause: The default collate takes a list for a record with fixed fields, and zips the id lists.
    # Fix: Join the ids end to end and keep offsets, as collate.py does.
    batch = next(iter(DataLoader(records, batch_size=6, collate_fn=collate)))
    start, end = batch["offsets"][1:3]
    fixed = batch["ids"][start:end]  # the second record's ids
    right = ids_of(records[1])
    return Values(right, fixed)


@CASES.add(raises="stack expects each tensor to be equal size")
def two_inputs() -> Values:
    """Two inputs of shape [n, D], each with its own n."""
    samples: Any = [(torch.rand(3, 4), torch.rand(7, 2)), (torch.rand(5, 4), torch.rand(2, 2))]
    with fails():
        next(iter(DataLoader(samples, batch_size=2)))

    # Cause: Each input's first dim varies, and stacking needs every dim to be equal.
    # Fix: Join each input's rows end to end, with offsets of its own.
    def pack(samples: list[Any]) -> list[tuple[Tensor, Tensor]]:
        packed = []
        for inputs in zip(*samples, strict=True):
            offsets = torch.tensor([0] + [len(rows) for rows in inputs]).cumsum(0)
            packed.append((torch.cat(inputs), offsets))
        return packed

    batch = next(iter(DataLoader(samples, batch_size=2, collate_fn=pack)))
    means = [torch.segment_reduce(rows, "mean", offsets=offsets) for rows, offsets in batch]
    fixed = torch.cat(means, dim=1)[1]  # the second sample's mean of each input
    right = torch.cat([rows.mean(0) for rows in samples[1]])
    return Values(right, fixed)


@CASES.add(raises="expected Tensor as element 0 in argument 0, but got tuple")
def stack_tuples() -> Values:
    """torch.stack on a group of records of the same size."""
    records = six_records()[3:5]  # 9 ids each
    group = [features for features, _ in records]
    with fails():
        torch.stack(group)

    # Cause: Grouping makes the sizes equal, but a record is still a tuple, and torch.stack takes
    # tensors. (The question gave no traceback; this is our reading of it.)
    # Fix: Take the tuples apart, and stack field by field. same_size.py makes such groups.
    fields = [torch.tensor(np.stack(field)) for field in zip(*group, strict=True)]
    fixed = fields[2][1]  # the ids are [2, 9], and these are the second record's
    right = ids_of(records[1])
    return Values(right, fixed)


@CASES.add(raises="must have the same dtype")
def float64() -> Values:
    """float64 arrays meet a float32 layer."""
    records = six_records()[3:5]  # 9 ids each
    layer = nn.Linear(9, 1)
    (_, _, _, _, weights), _ = next(iter(DataLoader(records, batch_size=2)))
    with fails():
        layer(weights)

    # Cause: NumPy arrays are float64 and stay so in a batch, and layers are float32.
    # Fix: Name the dtype when you collate, as collate.py does.
    arrays = np.stack([features[4] for features, _ in records])
    fixed = layer(torch.tensor(arrays, dtype=torch.float32))[:, 0]
    right = weights @ layer.weight[0].double() + layer.bias  # the same, worked out in float64
    return Values(right, fixed)


@CASES.add()
def transposed() -> Values:
    """Id lists of equal length come out transposed."""
    records = six_records()[3:5]  # 9 ids each
    id_lists: Any = [features[2] for features, _ in records]
    wrong = next(iter(DataLoader(id_lists, batch_size=2)))[0]  # the first record's ids
    right = ids_of(records[0])

    # Cause: The default collate zips lists position by position: 9 tensors of 2, not 2 of 9.
    # Fix: Make each id list a tensor before batching, or join the lists as collate.py does.
    id_tensors: Any = [torch.tensor(ids) for ids in id_lists]
    fixed = next(iter(DataLoader(id_tensors, batch_size=2)))[0]
    return Values(right, fixed, wrong)


@CASES.add()
def padded_mean() -> Values:
    """A mean counts the padding."""
    records = six_records()
    embedding = nn.Embedding(7000, 3)
    padded = pad_sequence([ids_of(record) for record in records], batch_first=True)  # [6, 10]
    wrong = embedding(padded).mean(1)[0]  # the first record, which has 5 ids
    right = embedding(ids_of(records[0])).mean(0)

    # Cause: The mean divides by the padded length, and takes in the embedding of the pad id.
    # Fix: Don't pad. Give an embedding bag the joined ids and their offsets, as model.py does.
    batch = collate(records)
    means = F.embedding_bag(
        batch["ids"], embedding.weight, batch["offsets"], mode="mean", include_last_offset=True
    )
    fixed = means[0]
    return Values(right, fixed, wrong)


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

"""The dataset: records ((count, span, [ids], entropy, array(weights)), array(target))."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from examplekit.args import TrainArgs
from examplekit.errors import note
from examplekit.resuming import make_splits, saved_run
from examplekit.splits import Splits

from .readers import ReaderArgs, read_records
from .records import Record
from .synthetic import synthetic_splits

MAX_KNOWN_IDS = 200_000


class SparseDataset(Dataset[Record]):
    def __init__(self, records: list[Record]) -> None:
        self.records = records
        self.sizes = [len(features[2]) for features, _ in records]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Record:
        return self.records[index]


@dataclass
class DataArgs(ReaderArgs, TrainArgs):
    """The flags that every example trains with, and this one's reader's."""


def load_splits(args: DataArgs) -> Splits[Record]:
    def read() -> dict[str, list[Record]]:
        return read_records(Path(args.data), args) if args.data else synthetic_splits()

    return make_splits(args, read, input_of=_bag, identify=_identity)


def _bag(record: Record) -> object:
    """A record as the model sees it: in float32, and with its ids in no order."""
    (_, span, ids, _, weights), _ = record
    return span, *sorted(zip(ids, weights.astype(np.float32).tolist(), strict=True))


def _identity(record: Record) -> object:
    (count, span, ids, entropy, weights), target = record
    return count, span, ids, round(entropy, 3), weights, target  # a logarithm's last bit varies


def target_origin(args: TrainArgs, train: list[Record]) -> list[float]:
    """What the model's targets count from. In float32, 1.7e9 and 1.7e9 + 60 are one number."""
    targets = np.stack([target for _, target in train])  # [N, K]
    if saved := saved_run(args):
        origin = saved["setup"].get("origin", [])
        return origin if len(origin) == targets.shape[1] else [0.0] * targets.shape[1]
    return np.median(targets, axis=0).tolist()


def counted_from(origin: list[float], records: list[Record]) -> list[Record]:
    return [(features, target - origin) for features, target in records]


def known_ids(records: list[Record]) -> Tensor:
    """The ids that get a row in the embedding."""
    counts = Counter(i for features, _ in records for i in features[2])
    if len(counts) > MAX_KNOWN_IDS:
        note(f"of {len(counts):,} distinct ids, the model uses the {MAX_KNOWN_IDS:,} most common")
    return torch.tensor([i for i, _ in counts.most_common(MAX_KNOWN_IDS)], dtype=torch.int64)

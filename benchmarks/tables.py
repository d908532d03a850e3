"""`ArrowDataset` beside Python records: the time of an epoch, and the memory of a worker."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.feather
import torch
from torch.utils.data import DataLoader

from collatekit import Collate, Pack, Stack
from collatekit.arrow import ArrowDataset

from .race import Row, Work, race, read, speedup

COLLATE = Collate({"ids": Pack(), "weights": Pack(), "target": Stack(torch.float32)})
ROWS = 200_000


def epoch_work(dataset: Any, collate: Any) -> Work:
    order = np.random.default_rng(0).permutation(len(dataset)).tolist()
    batches = [order[start : start + 256] for start in range(0, len(order), 256)]
    loader = DataLoader(dataset, batch_sampler=batches, collate_fn=collate)
    return Work(
        lambda _: [read(*batch) for batch in loader],
        repeats=3,
        outputs=lambda epoch: [tensor for batch in epoch for tensor in batch],
    )


def records_in(path: Path) -> list[dict[str, Any]]:
    records = map(json.loads, path.read_text().splitlines())
    return [{key: record[key] for key in ("ids", "weights", "target")} for record in records]


def our_epoch(path: Path) -> Work:
    def collate(samples: Any) -> Any:
        batch = COLLATE(samples)
        return batch["ids"].values, batch["weights"].values, batch["ids"].offsets, batch["target"]

    return epoch_work(ArrowDataset(pa.Table.from_pylist(records_in(path))), collate)


def plain_epoch(path: Path) -> Work:
    def collate(samples: Any) -> Any:
        return (
            torch.cat([torch.tensor(s["ids"]) for s in samples]),
            torch.cat([torch.tensor(s["weights"], dtype=torch.float32) for s in samples]),
            torch.tensor([0] + [len(s["ids"]) for s in samples]).cumsum(0),
            torch.tensor([s["target"] for s in samples], dtype=torch.float32),
        )

    return epoch_work(records_in(path), collate)


def epoch_rows(data: Path) -> Iterator[Row]:
    path = data / "massbank" / "train.jsonl"
    ours, plain = race([partial(our_epoch, path), partial(plain_epoch, path)], turns=9)
    work = "an epoch of the MassBank subset through `ArrowDataset`, batch 256"
    yield speedup(work, "a plain collate on Python records", ours, plain)


def private_mib(samples: Any) -> float:
    """Collate, then report the memory that this worker has written to, and so can't share."""
    Collate({"ids": Pack()})(samples)
    sizes = re.findall(r"Private_Dirty:\s+(\d+)", Path("/proc/self/smaps_rollup").read_text())
    return int(sizes[0]) / 1024


def worker_growth(as_arrow: bool) -> float:
    table = pa.table({"ids": list(np.random.default_rng(0).integers(1000, 10**6, (ROWS, 10)))})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "ids.arrow")
        pyarrow.feather.write_feather(table, path, compression="uncompressed")
        with path.open("rb+") as file:
            os.fsync(file.fileno())  # or the file's own pages would count as written
        dataset: Any = ArrowDataset(path) if as_arrow else table.to_pylist()
        options: dict[str, Any] = {"num_workers": 1, "multiprocessing_context": "fork"}
        sizes = list(DataLoader(dataset, 1000, shuffle=True, collate_fn=private_mib, **options))
    return sizes[-1] - sizes[0]


def memory_rows() -> Iterator[Row]:
    if Path("/proc/self/smaps_rollup").exists():  # Linux
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            ours, lists = pool.map(worker_growth, (True, False))
        epoch = f"an epoch of {ROWS:,} lists of 10 ids, through `ArrowDataset`"
        work = f"a worker's memory growth over {epoch}"
        yield Row(work, "Python lists", f"**{ours:.0f} MiB** against {lists:.0f}")

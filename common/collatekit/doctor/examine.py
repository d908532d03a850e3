"""`diagnose`: read, choose the rules, try them, and measure the padding."""

import math
import os
import pickle
import re
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from torch import Tensor

from .._core.errors import CollateError, Place
from .._core.limits import check_nesting
from .._core.records import children
from ..collate import Collate
from ..containers import Packed, Padded
from ..sampler import BucketBatchSampler
from .diagnosis import Diagnosis, Problem
from .findings import Column, Findings
from .reading import Failure, Reader, one_line
from .sketch import sketch
from .structure import as_collate, rules_for

MOST_TENSORS = 256  # in a batch; the usual limit of 1024 open files is shared by several batches
MOST_KINDS_OF_FAILURE = 10


def diagnose(
    dataset: Any, *, batch_size: int = 32, max_samples: int | None = 2000, progress: bool = False
) -> Diagnosis:
    """Read up to `max_samples` samples (None for all), and work out how to batch them.

    >>> diagnosis = diagnose([{"ids": [1, 2], "y": 0}, {"ids": [3], "y": 1}, {"ids": [4]}])
    >>> diagnosis.collate
    Collate({'ids': Pad(dtype=torch.int64)})
    >>> print(*diagnosis.problems)
    field "y", sample 2: the key 'y' is missing. Give it a default.
    """
    if batch_size < 1 or (max_samples is not None and max_samples < 1):
        raise ValueError("batch_size and max_samples must be at least 1.")
    reader, found = Reader(dataset, max_samples, progress), Findings()
    column: Column = []
    failures: dict[str, list[tuple[int, str]]] = {}
    nones: list[int] = []
    trial: dict[int, Any] = {}  # the only samples that are kept: a batch, and one of each make
    makes: set[Hashable] = set()
    for index, sample in reader:
        if sample is None:
            nones.append(index)
            continue
        if not isinstance(sample, Failure):
            try:
                check_nesting(sample, Place(name=lambda _: "it"), 0)
                column.append((index, sketch(sample, is_sample=True)))
            except CollateError as error:
                sample = Failure(error)
        if isinstance(sample, Failure):  # grouped by message, numbers and quoted names aside
            kind = re.sub(r"\d+|'[^']*'", "", sample.text)
            failures.setdefault(kind, []).append((index, sample.text))
            continue
        make = column[-1][1].signature()
        if len(trial) < batch_size or (make not in makes and len(makes) < 100):
            trial[index] = sample
            makes.add(make)

    _report_failures(list(failures.values()), found)
    found.problem((), nones, "is None. Mend it, or keep skip_none=True, which drops it.")
    if not reader.count:
        found.problems.append(Problem("", [], "The dataset is empty."))
    collate = as_collate(rules_for(column, (), found) if column else {}, skip_none=bool(nones))
    odd = {index for problem in found.problems for index in problem.indices}
    _try_out(collate, {i: sample for i, sample in trial.items() if i not in odd}, batch_size, found)
    _measure_padding(found, batch_size)
    for field in found.fields:
        field.odd = sorted({i for p in found.problems if p.field == field.path for i in p.indices})
    return Diagnosis(
        collate, found.fields, found.problems, found.notes, reader.count, reader.total, batch_size
    )


def _report_failures(groups: list[list[tuple[int, str]]], found: Findings) -> None:
    rest = sorted(entry for group in groups[MOST_KINDS_OF_FAILURE:] for entry in group)
    for group in filter(None, [*groups[:MOST_KINDS_OF_FAILURE], rest]):
        which = "The first raises" if len(group) > 1 else "It raises"
        found.problem((), (index for index, _ in group), f"can't be loaded. {which} {group[0][1]}")


def _try_out(collate: Collate, samples: dict[int, Any], batch_size: int, found: Findings) -> None:
    """Collate some sound samples for real, and pickle the batch as a worker would."""
    if not samples:
        return
    indices = list(samples)
    try:
        batch = collate.collate(
            list(samples.values()), Place(name=lambda i: f"sample {indices[i]}")
        )
    except CollateError as error:
        found.problems.append(Problem("", [], f"No rule was found for this: {one_line(error)}"))
        return
    if _why_unpicklable(batch):
        reasons = {index: _why_unpicklable(collate([sample])) for index, sample in samples.items()}
        culprits = [index for index, reason in reasons.items() if reason]
        found.problem(
            (),
            culprits,
            f"can't be pickled ({reasons[culprits[0]] if culprits else ''}), so a worker "
            "could never send the batch, and the loader would wait for ever. Define classes at "
            "module level, under their own names.",
        )
    tensors = _count_tensors(collate(list(samples.values())[:batch_size]))
    if tensors > MOST_TENSORS:
        text = (
            f"A batch holds {tensors:,} separate tensors. From a worker each takes a file "
            "descriptor (Too many open files). Join them with torch.cat or Pack()."
        )
        found.problems.append(Problem("", [], text))


def _why_unpicklable(batch: Any) -> str:
    try:
        with open(os.devnull, "wb") as nowhere:
            pickle.dump(batch, nowhere)
    except Exception as error:
        return str(error)
    return ""


def _count_tensors(batch: Any) -> int:
    if isinstance(batch, Packed):
        return 1 + _count_tensors(batch.values)
    if isinstance(batch, Padded | Tensor):
        return 1 + isinstance(batch, Padded)
    return sum(map(_count_tensors, children(batch)))


def _measure_padding(found: Findings, batch_size: int) -> None:
    for field in found.fields:
        if field.path in found.sizes:
            sizes = np.array(list(found.sizes[field.path].values()))
            field.random_padding, field.bucketed_padding = (
                _share_of_padding(sizes, BucketBatchSampler(keys, batch_size=batch_size))
                for keys in (np.ones(len(sizes)), sizes)  # equal sizes are grouped at random
            )


def _share_of_padding(sizes: np.ndarray, batches: Iterable[list[int]]) -> float:
    padded = sum(len(batch) * math.prod(sizes[batch].max(0).tolist()) for batch in batches)
    return 1 - float(sizes.prod(1).sum()) / padded if padded else 0.0

"""`diagnose`: read the samples, choose the rules, and try both those and the user's own loader."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from .._core.advice import advise
from .._core.advice.calls import as_collate
from .._core.advice.findings import Column, Findings, Problem
from .._core.advice.numeric import has_sparse_records
from .._core.advice.sketch import sketch_sample
from .._core.errors import CollateError
from .._core.restoring import keeping_random_state
from ..collate import build, optional_fields
from .candidates import plain_collate, try_on_samples
from .checks import check_in_step, check_optional_fields, check_values, table_row
from .diagnosis import Diagnosis
from .reading import Failure, Reader
from .trial import Trial

MOST_KINDS_OF_FAILURE = 10
MOST_STRUCTURES = 100  # of which a sample is kept, to try the advised rules on
NO_LOADER = "Not tried: your own loader. To try it, give the DataLoader instead of its dataset."


def diagnose(
    dataset: Any,
    *,
    batch_size: int | None = None,
    max_samples: int | None = 2000,
    progress: bool = False,
) -> Diagnosis:
    """Read a dataset, find the samples that are odd, and work out how to batch the others.

    Args:
        dataset: A dataset or a DataLoader. For a DataLoader, it also runs that loader's own
            sampler, collate function and workers. A collate function that works is left alone.
        batch_size: The batch size for which the share of padding is shown. The default is the
            loader's, or 32.
        max_samples: How many samples to read, or None for all. They come from all over a
            map-style dataset, and from the start of a stream.
        progress: Whether to print a count of the samples that have been read.

    Returns:
        A `Diagnosis`. Print it for the report.

    >>> diagnosis = diagnose([{"ids": [1, 2], "y": 0}, {"ids": [3], "y": 1}, {"ids": [4]}])
    >>> diagnosis.collate
    Collate({'ids': Pad(dtype=torch.int64)})
    >>> print(*diagnosis.problems)
    field "y", sample 2: the key 'y' is missing. Give it a default, or use Maybe.
    """
    if any(limit is not None and limit < 1 for limit in (batch_size, max_samples)):
        raise ValueError("batch_size and max_samples must be at least 1.")
    trial, optional = None, []
    if isinstance(dataset, DataLoader):
        trial = Trial(dataset)
        optional = optional_fields(dataset.collate_fn)
        batch_size = batch_size or dataset.batch_size
        dataset = dataset.dataset
    batch_size = batch_size or 32
    reader = Reader(dataset, max_samples, progress, trial.take if trial else None)

    with keeping_random_state():
        samples = _read(reader, batch_size)
        found = _advise(samples, optional)
        # These stop the advised rules. The loader's own collate function may well take them.
        misfits = list(found.problems)
        _report_failures(samples.unloadable, "can't be loaded", found)
        if not reader.count:
            found.loader_problem("The dataset is empty.")
        check_values(found)
        check_optional_fields(found)
        check_in_step(found)
        if trial and reader.count:
            trial.run(reader, {index for index, _ in samples.unloadable}, misfits)

        call = as_collate(found.rules, skip_none=bool(samples.nones))
        advised, plain = None, None
        if trial and trial.batches_all_but(misfits):
            found.notes.clear()  # they are about the advised rules
        else:
            odd = {index for problem in found.problems for index in problem.indices}
            sound = {index: x for index, x in samples.kept.items() if index not in odd}
            if advised := try_on_samples(call, sound, batch_size, found):
                plain = plain_collate(advised, list(sound.values()), found)
            if advised and has_sparse_records(found):
                found.remark(
                    "These look like sparse records. EmbeddingBag and other models that take "
                    f"values and offsets need no padding: {advised.packed()}"
                )

    fields = [table_row(found, path, batch_size) for path in found.columns]
    if trial:
        if trial.works:
            _accept(misfits, found)
        found.problems += trial.found.problems
        found.notes += trial.found.notes
    return Diagnosis(
        collate=build(advised or call),
        fields=fields,
        problems=found.problems,
        notes=[text for _, text in found.notes],
        samples_read=reader.count,
        samples_in_all=reader.total,
        batch_size=batch_size,
        tried=trial.summary() if trial else NO_LOADER,
        not_tried=trial.not_tried() if trial else (),
        loader_works=trial is not None and trial.works,
        needs_collate=advised is not None,
        plain_collate=plain,
        stream_failed=reader.stream_failed,
    )


@dataclass
class _Samples:
    """What is kept of the samples that were read, by dataset index."""

    sketches: Column = field(default_factory=list)
    kept: dict[int, Any] = field(default_factory=dict)  # a batch, and one of each structure
    nones: list[int] = field(default_factory=list)
    unloadable: list[tuple[int, Failure]] = field(default_factory=list)
    unbatchable: list[tuple[int, Failure]] = field(default_factory=list)  # by any of our rules


def _read(reader: Reader, batch_size: int) -> _Samples:
    samples = _Samples()
    structures: set[Hashable] = set()
    for index, sample in reader:
        if sample is None:
            samples.nones.append(index)
            continue
        if isinstance(sample, Failure):
            samples.unloadable.append((index, sample))
            continue
        try:
            sketch = sketch_sample(sample)
        except CollateError as error:
            samples.unbatchable.append((index, Failure(error)))
            continue
        samples.sketches.append((index, sketch))
        is_new = sketch.signature() not in structures and len(structures) < MOST_STRUCTURES
        if is_new or len(samples.kept) < batch_size:
            samples.kept[index] = sample
            structures.add(sketch.signature())
    return samples


def _advise(samples: _Samples, optional: list[str]) -> Findings:
    write = partial(as_collate, skip_none=bool(samples.nones))
    found = advise(samples.sketches, write, pins_dtypes=True, optional=optional)
    found.problem((), samples.nones, "is None. Mend it, or drop it as skip_none=True does.")
    _report_failures(samples.unbatchable, "can't be batched", found)
    return found


def _report_failures(failures: list[tuple[int, Failure]], what: str, found: Findings) -> None:
    """One problem for each kind of error."""
    by_kind: dict[str, list[tuple[int, Failure]]] = {}
    for index, failure in failures:
        has_room = failure.kind in by_kind or len(by_kind) < MOST_KINDS_OF_FAILURE
        by_kind.setdefault(failure.kind if has_room else "others", []).append((index, failure))
    for group in by_kind.values():
        _, first = group[0]
        subject = "The first" if len(group) > 1 else "It"
        found.problem((), (index for index, _ in group), f"{what}. {subject} raises {first.text}")


def _accept(misfits: list[Problem], found: Findings) -> None:
    """Turn them into notes, without their fixes, since the loader's own function took them."""
    for problem in misfits:
        found.problems.remove(problem)
        evidence = problem.description.partition(". ")[0]
        found.remark(f"{replace(problem, description=evidence)}. Your collate takes that.")

"""`diagnose`: read the samples, choose the rules, and try both those and the user's own loader."""

from collections.abc import Hashable
from typing import Any

from torch.utils.data import DataLoader

from .._core.advice import advise
from .._core.advice.calls import as_collate, dotted
from .._core.advice.findings import Column, Findings, Problem
from .._core.advice.sketch import sketch_sample
from .._core.errors import CollateError, Place
from .._core.restoring import keeping_random_state
from ..collate import Collate, build, optional_fields
from .candidates import plain_collate
from .checks import check_in_step, check_optional_fields, check_values, table_row
from .diagnosis import Diagnosis
from .reading import Failure, Reader
from .sending import why_unpicklable, why_unsendable
from .trial import Trial

MOST_KINDS_OF_FAILURE = 10
MUCH_PADDING = 0.1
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
            sampler, collate function and workers.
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
        trial, batch_size = Trial(dataset), batch_size or dataset.batch_size
        dataset, optional = dataset.dataset, optional_fields(dataset.collate_fn)
    batch_size = batch_size or 32
    reader = Reader(dataset, max_samples, progress, trial.take if trial else None)

    with keeping_random_state():
        column, kept, failures, nones = _read(reader, batch_size)
        found = advise(column, lambda rules: as_collate(rules, bool(nones)), True, optional)
        _report_failures(failures, found)
        found.problem((), nones, "is None. Mend it, or keep skip_none=True, which drops it.")
        if not reader.count:
            found.problems.append(Problem("", [], "The dataset is empty."))
        check_values(found)
        check_optional_fields(found)
        check_in_step(found)
        call = as_collate(found.rules, bool(nones))
        odd = {index for problem in found.problems for index in problem.indices}
        sound = {i: x for i, x in kept.items() if i not in odd}
        _try_out(build(call), sound, batch_size, found)
        plain = plain_collate(call, list(sound.values()), found)
        if trial and reader.count:
            broken = {index for group in failures for index, _ in group}
            trial.run(reader.is_stream, max_samples, broken, found)

    fields = [table_row(found, path, batch_size) for path in found.columns]
    packable = {dotted(path) for path, (_, dims) in found.pads.items() if len(dims) == 1}
    padding = max((f.random_padding or 0 for f in fields if f.path in packable), default=0)
    if padding >= MUCH_PADDING:
        found.remark(
            f"Up to {padding:.0%} of a random batch is padding. Sparse records, graphs and other "
            f"models that take values and offsets need none: {call.packed()}"
        )
    return Diagnosis(
        build(call),
        fields,
        found.problems,
        [text for _, text in found.notes],
        reader.count,
        reader.total,
        batch_size,
        trial.summary() if trial else NO_LOADER,
        trial.not_tried() if trial else (),
        loader_works=bool(trial and trial.works),
        needs_collate=not (trial and trial.works),
        plain_collate=plain,
    )


def _read(
    reader: Reader, batch_size: int
) -> tuple[Column, dict[int, Any], list[list[tuple[int, str]]], list[int]]:
    """The sketches; a batch of samples and one of each make; failures by kind; and the Nones."""
    column: Column = []
    failures: dict[str, list[tuple[int, str]]] = {}
    kept: dict[int, Any] = {}
    nones: list[int] = []
    makes: set[Hashable] = set()
    for index, sample in reader:
        if sample is None:
            nones.append(index)
            continue
        if not isinstance(sample, Failure):
            try:
                column.append((index, sketch_sample(sample)))
            except CollateError as error:
                sample = Failure(error)
        if isinstance(sample, Failure):
            failures.setdefault(sample.kind, []).append((index, sample.text))
            continue
        make = column[-1][1].signature()
        if len(kept) < batch_size or (make not in makes and len(makes) < 100):
            kept[index] = sample
            makes.add(make)
    return column, kept, list(failures.values()), nones


def _report_failures(groups: list[list[tuple[int, str]]], found: Findings) -> None:
    rest = sorted(entry for group in groups[MOST_KINDS_OF_FAILURE:] for entry in group)
    for group in filter(None, [*groups[:MOST_KINDS_OF_FAILURE], rest]):
        which = "The first raises" if len(group) > 1 else "It raises"
        found.problem((), (index for index, _ in group), f"can't be loaded. {which} {group[0][1]}")


def _try_out(collate: Collate, samples: dict[int, Any], batch_size: int, found: Findings) -> None:
    """Collate some sound samples for real with the advised rules, as a worker would."""
    if not samples:
        return
    indices, values = list(samples), list(samples.values())
    try:
        batch = collate.collate(values, Place(name=lambda i: f"sample {indices[i]}"))
    except CollateError as error:
        found.problems.append(Problem("", [], f"No rule was found: {Failure.clip(str(error))}"))
        return
    if why_unpicklable(batch):
        culprits = [index for index in indices if why_unpicklable(collate([samples[index]]))]
        found.problem((), culprits, f"its batch {why_unsendable(batch)}")
    elif reason := why_unsendable(collate(values[:batch_size])):
        found.problems.append(Problem("", [], f"A batch {reason}"))

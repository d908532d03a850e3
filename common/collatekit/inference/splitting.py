"""Cut a batch's output into samples, in the way that gives the values of samples run alone.

A dim of size 7 may be the batch, a padded length, or 7 classes. So every way to cut it is tried,
and those are kept that give what the references gave. Each part then is what its sample would give
as a batch of one.
"""

from collections.abc import Iterable, Mapping
from itertools import pairwise, product
from typing import Any

import numpy as np
from torch import Tensor

from .._core.nested import Path, children, output_name
from .._core.records import Kept, fields_of, rebuild
from .comparing import agree, typical_size

References = Mapping[int, Any]  # what some samples give alone, by their position in the batch
Index = tuple[int | slice, ...]  # one sample's place in a tensor
Spans = tuple[tuple[int, int], ...]  # where each sample starts and stops in a dim


class Mismatch(Exception):
    """The batch doesn't give what its samples give alone. The message says where."""


class Unsplittable(Mismatch):
    """No cut even gives the right shapes."""


def split(
    output: Any,
    references: References,
    sizes: np.ndarray,
    rounding: float,
    unclear: set[int],
    path: Path = (),
) -> list[Any]:
    """One part for each row of `sizes` [B, K], which holds the samples' sizes in the input.

    A sample is added to `unclear` if cuts that fit all references give it different parts, or if
    it is the largest and may have lost its end.
    """
    if output is None and all(own is None for own in references.values()):
        return [None] * len(sizes)
    if any(type(own) is not type(output) for own in references.values()):
        raise Mismatch(f"{output_name(path)} has another type in a batch than alone")
    if isinstance(output, Tensor | np.ndarray) or _is_list_of_samples(output, references):
        cuts = matching_cuts(output, references, sizes, rounding, path)
        chosen, *others = ([take(output, index) for index in cut] for cut in cuts)
        for sample in set(range(len(sizes))) - references.keys():
            if not all(agree(other[sample], chosen[sample], rounding) for other in others):
                unclear.add(sample)
        largest = int(sizes.sum(1).argmax())
        if largest not in references and _leaves_an_edge_out(cuts[0], _shape(output)):
            unclear.add(largest)
        return chosen
    fields = children(output)
    if fields is None:
        raise Mismatch(f"{output_name(path)} is one {type(output).__name__} for the whole batch")
    if any(fields_of(own).keys() != fields.keys() for own in references.values()):
        raise Mismatch(f"{output_name(path)} has other fields in a batch than alone")

    columns = {}
    for key, field in fields.items():
        own_fields = {sample: fields_of(own)[key] for sample, own in references.items()}
        columns[key] = split(field, own_fields, sizes, rounding, unclear, (*path, key))
    return [rebuild(output, {k: c[i] for k, c in columns.items()}) for i in range(len(sizes))]


def _leaves_an_edge_out(cut: list[Index], shape: tuple[int, ...]) -> bool:
    for places, size in zip(zip(*cut, strict=True), shape, strict=True):
        spans = [place for place in places if isinstance(place, slice)]
        if spans and max(s.stop for s in spans) - min(s.start for s in spans) < size:
            return True
    return False


def _is_list_of_samples(output: Any, references: References) -> bool:
    """A list that is as long for one sample, as one with an entry per layer is, is a record."""
    if not (isinstance(output, list) or type(output) is tuple):
        return False
    return isinstance(output, Kept) or any(len(own) != len(output) for own in references.values())


def matching_cuts(
    output: Any, references: References, sizes: np.ndarray, rounding: float, path: Path = ()
) -> list[list[Index]]:
    """Every way to cut a tensor or a list that gives the references' values. At least one."""
    shapes = {sample: _shape(own) for sample, own in references.items()}
    cuts = list(_cuts(_shape(output), shapes, sizes))
    if not cuts:
        raise Unsplittable(
            f"{output_name(path)} can't be split into samples: its shape is {list(_shape(output))} "
            f"for a batch of {len(sizes)}, and {list(min(shapes.values()))} for one of them alone"
        )
    floor = typical_size(list(references.values()))
    for sample, own in references.items():
        cuts = [cut for cut in cuts if agree(take(output, cut[sample]), own, rounding, floor)]
    if not cuts:
        raise Mismatch(f"a sample's {output_name(path)} has other values in a batch than alone")
    return cuts


def take(output: Any, index: Index) -> Any:
    if isinstance(output, list | tuple):
        return rebuild(output, dict(enumerate(output[index[0]])))  # type: ignore[arg-type]
    return output[index]


def _shape(output: Any) -> tuple[int, ...]:
    return (len(output),) if isinstance(output, list | tuple) else tuple(output.shape)


def _cuts(
    shape: tuple[int, ...], shapes: Mapping[int, tuple[int, ...]], sizes: np.ndarray
) -> Iterable[list[Index]]:
    """The cuts of a tensor of `shape` that give the references their `shapes`."""
    count, ranks = len(sizes), {len(own) for own in shapes.values()}
    if ranks == {len(shape) - 1}:  # squeeze() took the batch dim of a sample alone
        for dim in (dim for dim, size in enumerate(shape) if size == count):
            restored = {sample: (*own[:dim], 1, *own[dim:]) for sample, own in shapes.items()}
            for cut in _cuts(shape, restored, sizes):
                if all(index[dim] == slice(i, i + 1) for i, index in enumerate(cut)):
                    yield [(*index[:dim], i, *index[dim + 1 :]) for i, index in enumerate(cut)]
    if ranks != {len(shape)}:
        return

    choices = []
    for dim, size in enumerate(shape):
        known = {sample: own[dim] for sample, own in shapes.items()}
        choices.append(_readings(size, known, sizes))
    for choice in product(*choices):
        if sum(is_joined for _, is_joined in choice) == 1:  # one dim tells the samples apart
            yield [tuple(slice(*spans[i]) for spans, _ in choice) for i in range(count)]


def _readings(size: int, known: Mapping[int, int], sizes: np.ndarray) -> list[tuple[Spans, bool]]:
    """Where the samples may lie in a dim of `size`, and whether that is end to end.

    A sample has an equal share of it, all of it, or as much as one of its sizes in the input.
    """
    count = len(sizes)
    readings: list[tuple[Spans, bool]] = []
    share = size // count
    if share * count == size and set(known.values()) == {share}:
        readings.append((tuple((i * share, (i + 1) * share) for i in range(count)), True))
    for lengths in ([size] * count, *sizes.T.tolist()):
        if any(lengths[sample] != length for sample, length in known.items()):
            continue
        if sum(lengths) == size:
            readings.append((tuple(pairwise([0, *np.cumsum(lengths).tolist()])), True))
        if max(lengths) <= size:
            readings.append((tuple((0, length) for length in lengths), False))
            readings.append((tuple((size - length, size) for length in lengths), False))
    return list(dict.fromkeys(readings))

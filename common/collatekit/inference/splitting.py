"""Cut a model's output into samples, without guessing which dim is which.

A dim of size 7 may be the batch, a padded length, or 7 classes. So each dim starts with every
reading that fits its size, and loses those that don't fit it in another batch.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from .._core.errors import CollateError
from .._core.records import Container, Kept, fields_of, rebuild, record_kind

Path = tuple[Hashable, ...]
Spans = tuple[tuple[int, int], ...]  # where each sample starts and stops in a dim
Reading = tuple[int, Spans]  # with the size of a dim that it fits
Readings = Mapping[Hashable, Reading]

BATCH, WHOLE, PACKED = "batch", "whole", "packed"  # the other readings are padded dims of the input
_LIST_OF_SAMPLES = "or a list with one entry per sample"


class Unclear(Exception):
    """Readings that cut differently are left. Running `sample` alone may tell them apart."""

    def __init__(self, sample: int, path: Path, dim: int, size: int) -> None:
        self.sample = sample
        self.error = _refusal(
            path,
            f"has size {size} in dim {dim}, which may be padding or not",
            f"have forward return batch.with_data(output) to cut it, {_LIST_OF_SAMPLES}",
        )


class Splitter:
    def __init__(self) -> None:
        self._left: dict[Hashable, set[Hashable]] = {}  # each dim's readings
        self.saw_bare_tensor = False

    def split(self, output: Any, count: int, readings: Readings, path: Path = ()) -> list[Any]:
        """`count` results. `readings` are the input's ragged dims."""
        if isinstance(output, Container | Kept | PackedSequence) or _is_nested(output):
            return _own_samples(output, count, path)
        if isinstance(output, Tensor | np.ndarray):
            self.saw_bare_tensor = True
            return self._split_tensor(output, count, readings, path)
        if isinstance(output, list) or type(output) is tuple:
            # One entry per sample, or else a record, as a tuple with an entry per layer is.
            names, _ = self._read(len(output), count, {}, path, 0)
            if names == {BATCH} or (BATCH in names and isinstance(output, list)):
                return list(output)
        elif output is None:
            return [None] * count
        elif not record_kind(type(output)):
            raise _refusal(path, f"is a {type(output).__name__}, not one for each sample")
        fields = fields_of(output).items()
        columns = {key: self.split(x, count, readings, (*path, key)) for key, x in fields}
        return [rebuild(output, {k: c[i] for k, c in columns.items()}) for i in range(count)]

    def observe(self, output: Any, readings: Readings) -> None:
        """Narrow the readings down by what one sample gave alone."""
        for path, shape in _shapes(output, ()):
            for dim, size in enumerate(shape):
                self._narrow(size, 1, readings, path, dim)

    def _split_tensor(self, x: Any, count: int, readings: Readings, path: Path) -> list[Any]:
        dims = [self._read(size, count, readings, path, dim) for dim, size in enumerate(x.shape)]
        # With one sample, any dim of size 1 reads as the batch.
        batch = [dim for dim, (names, _) in enumerate(dims) if BATCH in names][:1]
        is_packed = any(isinstance(n, tuple) and n[0] == PACKED for own, _ in dims for n in own)
        if not (batch or is_packed):
            raise _refusal(path, f"has shape {list(x.shape)}, with no dim for the samples")
        return [
            x[tuple(i if d in batch else slice(*spans[i]) for d, (_, spans) in enumerate(dims))]
            for i in range(count)
        ]

    def _narrow(
        self, size: int, count: int, readings: Readings, path: Path, dim: int
    ) -> dict[Hashable, Spans]:
        fitting = {name: spans for name, (width, spans) in readings.items() if width == size}
        fitting[WHOLE, size] = ((0, size),) * count
        if size == count:
            fitting[BATCH] = tuple((i, i + 1) for i in range(count))
        left = self._left[path, dim] = self._left.get((path, dim), set(fitting)) & set(fitting)
        return {name: fitting[name] for name in left}

    def _read(
        self, size: int, count: int, readings: Readings, path: Path, dim: int
    ) -> tuple[set[Hashable], Spans]:
        left = self._narrow(size, count, readings, path, dim)
        if not left:
            raise _refusal(
                path,
                f"changes its size in dim {dim} with the batch, and not as a Padded or Packed "
                "input does, so its padding is unknown",
                "collate with Pad, and for strided layers pass masked(model). Or have forward "
                f"return a Padded, {_LIST_OF_SAMPLES}",
            )
        first, *others = set(left.values())
        if others:
            lengths = np.diff([first, *others])[..., 0]  # [readings, B]
            raise Unclear(int(np.ptp(lengths, axis=0).argmax()), path, dim, size)
        return set(left), first


def _is_nested(output: Any) -> bool:
    return isinstance(output, Tensor) and output.is_nested


def _own_samples(output: Any, count: int, path: Path) -> list[Any]:
    if isinstance(output, PackedSequence):
        samples = unpack_sequence(output)
    else:
        samples = list(output if isinstance(output, Kept) else output.unbind())
    if len(samples) != count:
        raise _refusal(path, f"holds {len(samples)} samples, for a batch of {count}")
    return samples


def _shapes(output: Any, path: Path) -> Iterator[tuple[Path, tuple[int, ...]]]:
    if isinstance(output, Tensor | np.ndarray) and not _is_nested(output):
        yield path, tuple(output.shape)
    elif isinstance(output, list) or record_kind(type(output)):
        if isinstance(output, list) or type(output) is tuple:
            yield path, (len(output),)
        for key, part in fields_of(output).items():
            yield from _shapes(part, (*path, key))


def _refusal(path: Path, evidence: str, fix: str = "") -> CollateError:
    name = "output" + "".join(f"[{key!r}]" for key in path)
    fix = fix or (
        "pass forward=lambda model, batch: ..., and return only what has a row for each sample. "
        'For a loss, use reduction="none"'
    )
    return CollateError(f"predict can't split {name} by sample: it {evidence}.\nFix: {fix}.")

"""Find out by trial which plain arguments of a module that runs alone have a row per sample."""

from typing import Any

import torch
from torch import Tensor

from ..._core.nested import leaves
from ..axes import has_batch
from ..plain_arguments import MOST_READINGS, Path, Reading, possible_batch_dims, rows_of, value_at
from ..table import UnsupportedOperation
from ..trials import same_outputs
from .split_call import SplitCall


def find_reading(split: SplitCall) -> Reading:
    reading = _reading(split)
    sizes = {part.sizes for axis in split.axes for part in axis if part.is_padded}
    for path, dim in reading.items():
        value = value_at(split.call, path)
        if isinstance(value, Tensor) and any(_is_padded(value.movedim(dim, 0), n) for n in sizes):
            raise UnsupportedOperation(
                f"a plain argument ({_described(value)}) holds padding, which a sample alone "
                "doesn't have. Give it as a Padded. A mask can be left out"
            )
    return reading


def _is_padded(rows: Tensor, sizes: tuple[int, ...]) -> bool:
    """Whether along some dim each row turns to one constant, just where its sample ends."""
    for dim in range(1, rows.dim()):
        if rows.is_meta or rows.shape[dim] < max(sizes):
            continue
        for sided in (rows.movedim(dim, 1), rows.movedim(dim, 1).flip(1)):
            value = sided[sizes.index(min(sizes)), -1].flatten()[0]
            if rows.is_floating_point() and 0 < value.abs() < 1e4:  # no one pads with that
                continue
            pairs = list(zip(sided == value, sizes, strict=True))
            if all(is_value[n:].all() and not is_value[n - 1].all() for is_value, n in pairs):
                return True
    return False


def _reading(split: SplitCall) -> Reading:
    possible = possible_batch_dims(split.call, split.count) if has_batch(*split.axes) else [{}]
    if len(possible) == 1:
        return possible[0]
    key = "reading", *(tuple(reading.items()) for reading in possible)
    if key in split.learned:
        return split.learned[key]
    reading = _confirmed(split, possible)
    if reading is None:
        reading = _only_one(split, possible)
    undecided = [path for path in reading if _has_equal_rows(split, reading, path)]
    if not undecided:
        split.learned[key] = reading
    # Equal rows pass any trial. As a table of weights, they have their gradients to get right.
    weights = [p for p in undecided if getattr(value_at(split.call, p), "requires_grad", False)]
    as_tables = {path: dim for path, dim in reading.items() if path not in weights}
    return as_tables if weights and _confirmed(split, [as_tables]) is not None else reading


def _probes(split: SplitCall) -> set[int]:
    """The first sample, the last, and the largest, which suits any length in a plain list."""
    return {0, split.count - 1, split.by_size()[-1]}


def _confirmed(split: SplitCall, possible: list[Reading]) -> Reading | None:
    """The reading that gives a sample what the module gives it in a batch with no padding.

    The other rows of that batch have other values, or a module that reads only `x[0]` would pass.
    """
    expected = {}
    for index in _probes(split):
        shifts = [int(row != index) for row in range(split.count)]
        if batched := split.trial(split.batch_of(index, {}, shifts), in_eval=True):
            expected[index] = batched

    def agrees(reading: Reading, index: int) -> bool:
        outputs = split.trial(split.arguments(index, reading), in_eval=True)
        if outputs is None or len(outputs) != len(expected[index]):
            return False
        pairs = zip(outputs, expected[index], strict=True)
        matches = [_is_row(*pair, index, split.count) for pair in pairs if _has_dims(pair[1])]
        return bool(matches) and all(matches)

    for reading in possible if expected else ():
        if all(agrees(reading, index) for index in expected):
            return reading
    return None


def _has_dims(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _is_row(own: Any, whole: Tensor, index: int, count: int) -> bool:
    """Whether a sample's output is its part of a batch's, in whichever dim."""
    dims = [dim for dim, size in enumerate(whole.shape) if size and size % count == 0]
    rows = [whole.chunk(count, dim)[index] for dim in dims]
    squeezed = [row.squeeze(dim) for row, dim in zip(rows, dims, strict=True)]
    # Kernels round differently for another batch size, and a deep model adds that up.
    return any(same_outputs(own, part, digits=0.5) for part in (whole, *rows, *squeezed))


def _only_one(split: SplitCall, possible: list[Reading]) -> Reading:
    """For a module that takes no batch: the readings that run at all have to agree."""
    running: set[int] = set()
    is_clear = len(possible) <= MOST_READINGS
    for index in _probes(split):
        tries = [split.trial(split.arguments(index, each), in_eval=True) for each in possible]
        outputs = {place: output for place, output in enumerate(tries) if output is not None}
        running |= outputs.keys()
        is_clear = is_clear and all(same_outputs(tries[min(outputs)], o) for o in outputs.values())
    if not is_clear:
        paths = dict.fromkeys(path for reading in possible for path in reading)
        values = ", ".join(_described(value_at(split.call, path)) for path in paths)
        raise UnsupportedOperation(
            f"a plain argument ({values}) could be a table, or have a row for each sample. "
            "Keep a table in an attribute of the module, and give rows as a Padded"
        )
    return possible[min(running, default=0)]


def _described(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"a tensor of {list(value.shape)}"
    return repr(value) if isinstance(value, int) else f"a {type(value).__name__} of {len(value)}"


def _has_equal_rows(split: SplitCall, reading: Reading, path: Path) -> bool:
    if isinstance(value_at(split.call, path), int):
        return False
    calls = [rows_of(split.call, reading, [index]) for index in _probes(split)]
    first, *others = (leaves(value_at(call, path)) for call in calls)
    return all(all(map(_is_equal, first, other)) for other in others)


def _is_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return not a.is_meta and torch.equal(a, b)
    return repr(a) == repr(b)

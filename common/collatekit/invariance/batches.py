"""The batches that a check compares, made with the user's own collate function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.records import fields_of, rebuild, record_kind
from ..batch import map_tensors
from ..containers import Packed, Padded
from .matching import best_cut
from .tracing import tensors_in

CollateFn = Callable[[list[Any]], Any]


def tight(batch: Any) -> Any:
    """Without the padding that no sample needs, as `size` and `multiple_of` add it."""

    def trim(part: Any) -> Any:
        if isinstance(part, Packed):
            return Packed(tight(part.values), part.offsets, part.dim)
        if not isinstance(part, Padded) or len(part) == 0:
            return part
        data = part.data
        for axis, size in zip(part._axes, part.sizes.amax(0).tolist(), strict=True):
            data = data.narrow(axis, 0 if part.side == "right" else data.shape[axis] - size, size)
        return Padded(data.contiguous(), part.sizes, part.dims, part.side)

    return map_tensors(batch, trim)


def in_float64(batch: Any) -> Any:
    def widen(part: Any) -> Any:
        if isinstance(part, Packed):
            return Packed(in_float64(part.values), part.offsets, part.dim)
        data = getattr(part, "data", None)  # of a tensor, Padded or PackedSequence
        is_float = isinstance(data, Tensor) and data.is_floating_point()
        return part.to(torch.float64) if is_float else part

    return map_tensors(batch, widen)


def shapes_of(batch: Any) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(batch)]


def only_stacked(together: Any, alone: Sequence[Any]) -> bool:
    """Whether the batch merely stacks samples of one shape, so that it has no padding or seams."""
    full, own = shapes_of(together), shapes_of(alone[0])
    if any(shapes_of(batch) != own for batch in alone):
        return False
    if len(full) != len(own):  # a list with an entry per sample
        return True
    changes = [
        [(a, b) for a, b in zip(x, y, strict=False) if a != b]
        for x, y in zip(own, full, strict=True)
    ]
    return all(change in ([], [(1, len(alone))]) for change in changes)


def padding_sides(together: Any, alone: Sequence[Any]) -> list[str]:
    """The sides on which the batch's tensors turn out to be padded."""
    sides = set()
    for batched, *own in zip(tensors_in(together), *map(tensors_in, alone), strict=False):
        cuts = {side: best_cut(batched, own, [side]) for side in ("right", "left")}
        matching = [side for side, cut in cuts.items() if cut and cut[0] == 0]
        sides.update(matching if len(matching) == 1 else [])
    return sorted(sides) or ["right", "left"]


def less_and_more_padded(samples: list[Any], collate: CollateFn) -> tuple[Any, Any] | None:
    """The same few samples twice: padded to fit each other, and padded to fit all of `samples`."""

    def size(sample: Any) -> int:
        return sum(shape.numel() for shape in shapes_of(tight(collate([sample]))))

    by_size, count = sorted(samples, key=size), len(samples)
    smaller = [range(n) for n in (count - 1, count // 2) if n > 1]
    twice = [(i, i) for i in range(count)]  # BatchNorm needs two
    best, most_dims = None, 0
    for chosen in (*smaller, *twice):  # the choice that gets more padding in the most dims
        few = [by_size[i] for i in chosen]
        less = tight(collate(few))
        more = _first_rows(less, collate(few + by_size), collate(few + by_size + few))
        shapes = zip(shapes_of(less), shapes_of(more), strict=False)
        dims = sum(a != b for pair in shapes for a, b in zip(*pair, strict=False))
        if dims > most_dims:
            best, most_dims = (less, more), dims
    return best


def _first_rows(few: Any, everyone: Any, repeated: Any) -> Any:
    """Cut `everyone` down to the samples in `few`. Only batch dims grow when a sample repeats."""
    if isinstance(everyone, Tensor):
        for dim in range(everyone.dim()):
            if everyone.shape[dim] != repeated.shape[dim]:
                everyone = everyone.narrow(dim, 0, few.shape[dim])
        return everyone.contiguous()
    if isinstance(everyone, Padded):
        return Padded(everyone.data[: len(few)], few.sizes, everyone.dims, everyone.side)
    if isinstance(everyone, Packed):
        return Packed(
            _first_rows(few.values, everyone.values, repeated.values), few.offsets, few.dim
        )
    if isinstance(everyone, list) and len(everyone) != len(repeated):
        return few
    if hasattr(everyone, "batch_sizes"):  # a PackedSequence has no padding to add to
        return few
    if isinstance(everyone, list) or record_kind(type(everyone)):
        columns = [fields_of(batch) for batch in (few, everyone, repeated)]
        return rebuild(everyone, {k: _first_rows(*(c[k] for c in columns)) for k in columns[1]})
    return few if everyone != repeated else everyone

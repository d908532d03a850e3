"""What a model may do along the batch dim, because it doesn't mix the samples.

It may lay blocks that each hold the whole batch one after another, as heads are folded by hand, and
take them apart again. It may sort the samples, as packing needs. And it may fill in a mask row by
row. The rules for `cat`, `split` and indexing call these.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..axes import Axis, Part, has_batch, is_ragged, is_reordered, replaced, samples_in_rows
from ..broadcasting import from_right, line_up
from ..forward_pass import current_pass
from ..symbolic_sizes import Untraceable, is_tracing
from ..table import UnsupportedOperation
from ..tensor import axes_of, with_axes
from ..views import note_write

MIXES_SAMPLES = "works across the batch dim, which mixes the samples"


def join_blocks(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """`cat` along the batch. Three tensors of [B, L] give one whose dim 0 is (3, batch)."""
    blocks = [_blocks_of(axes_of(x)[dim]) for x in tensors]
    block = blocks[0][1]
    if any(other != block for _, other in blocks):
        raise UnsupportedOperation(MIXES_SAMPLES)
    labels = from_right(tensors[0].dim())
    # One block of each stands for it while the other dims are lined up.
    pieces = [
        as_blocks(piece, x, dim)
        for x, (count, _) in zip(tensors, blocks, strict=True)
        for piece in x.chunk(count, dim)
    ]
    lined_up, found = line_up(pieces, [labels] * len(pieces))
    axes = [found[label] for label in labels]
    axes[dim] = _repeated(block, len(pieces))
    return with_axes(torch.cat(list(lined_up), dim), axes)


def as_blocks(piece: Tensor, whole: Tensor, dim: int) -> Tensor:
    """Track a `piece` that was cut from `whole` along the batch. It must hold whole blocks."""
    _, block = _blocks_of(axes_of(whole)[dim])
    count, rest = divmod(piece.shape[dim], math.prod(part.width for part in block))
    if rest or not count:
        raise UnsupportedOperation(MIXES_SAMPLES)
    return with_axes(piece, replaced(axes_of(whole), [dim], _repeated(block, count)))


def _blocks_of(axis: Axis) -> tuple[int, Axis]:
    """How many blocks a dim has, and the axis of one: (2, 3, batch, L) is 6 of (batch, L)."""
    if not has_batch(axis):
        raise UnsupportedOperation(MIXES_SAMPLES)
    first = next(index for index, part in enumerate(axis) if part.is_batch or part.sizes)
    return math.prod(part.width for part in axis[:first]), axis[first:]


def _repeated(block: Axis, count: int) -> Axis:
    return block if count == 1 else (Part(count), *block)


def is_sorting(x: Tensor, dim: int, index: Any) -> bool:
    """Whether `index` might put the samples of `x` in another order, which has to be tracked."""
    axis = axes_of(x)[dim]
    if len(axis) != 1 or not has_batch(axis):
        return False
    if not isinstance(index, Tensor) or index.shape != (x.shape[dim],):
        return False
    return is_ragged(*axes_of(x)) or is_reordered(axis)


def reorder(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`x[index]` along the batch. It reads `index`, as `pad_packed_sequence` does."""
    if is_tracing():
        raise Untraceable("sorts its samples")
    [batch], rows = axes_of(x)[dim], index.tolist()
    if sorted(rows) != list(range(batch.width)):
        raise UnsupportedOperation("picks from the batch dim")
    samples = samples_in_rows((batch,))
    order = tuple(samples[row] for row in rows)
    if order == tuple(sorted(order)):
        order = ()
    axes = replaced(axes_of(x), [dim], (batch._replace(order=order),))
    entries: list[Any] = [slice(None)] * dim
    return with_axes(x[(*entries, index)], axes)


def is_row(x: Tensor, index: Any) -> bool:
    """Whether `x[index]` is one sample of a batch-first tensor, which `row_of` can give."""
    if type(index) is not int or x.stride(0) == 0 or is_tracing():
        return False
    batch, *others = axes_of(x)
    is_simple = len(batch) == 1 and all(len(axis) <= 1 for axis in others)
    return is_simple and has_batch(batch) and is_ragged(*others)


def row_of(x: Tensor, row: int) -> Tensor:
    """That sample's part of `x`, as a plain view with no padding.

    In a model that was written for one sample, `mask[0]` means each sample's own. So the rows are
    noted, and the pass is refused at its end unless the model has gone through all of them.
    """
    view = x[row]
    note_write(x)  # which the model may do through the view, unseen
    row %= len(x)
    sample = samples_in_rows(axes_of(x)[0])[row]
    for dim, axis in enumerate(axes_of(x)[1:]):
        if axis:
            view = view.narrow(dim, 0, axis[0].own(sample))
    if not hasattr(x, "unvisited_rows"):
        x.unvisited_rows = set(range(len(x)))  # type: ignore[attr-defined]
        current_pass().unvisited_rows.append(x.unvisited_rows)  # type: ignore[attr-defined]
    x.unvisited_rows.discard(row)  # type: ignore[attr-defined]
    return view

"""Move a batch of sequences between its padded form and its real rows.

The rows keep the padded tensor's number of dims, so that a call such as `x.mean(-1)` or
`x.transpose(1, 2)` means the same for both. With N real positions in all:

    padded  [B, L, D]    [B, H, L, D]    [B * L, D]
    rows    [N, 1, D]    [N, H, 1, D]    [N, D]
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.devices import send
from ..axes import Axes, Axis


class Layout(NamedTuple):
    """Where a padded tensor has its batch and its length. Both may be parts of one dim."""

    axes: tuple[Axis, ...]
    batch_dim: int
    length_dim: int
    lengths: tuple[int, ...]
    width: int  # the padded length

    @property
    def dims(self) -> tuple[int, int]:
        return self.batch_dim, self.length_dim


def layout_of(axes: Axes) -> Layout | None:
    """None, unless the axes hold the batch and one padded length, merged with nothing else."""
    return _layout_of(tuple(axes))


@lru_cache(maxsize=256)
def _layout_of(axes: tuple[Axis, ...]) -> Layout | None:
    parts = [(dim, part) for dim, axis in enumerate(axes) for part in axis]
    batches = [(dim, part) for dim, part in parts if part.is_batch]
    lengths = [(dim, part) for dim, part in parts if part.is_padded]
    if not (len(parts) == 2 and len(batches) == len(lengths) == 1):
        return None
    [(batch_dim, batch)], [(length_dim, length)] = batches, lengths
    if batch.order or batch.width != len(length.sizes):  # the sizes are listed as before a sort
        return None
    return Layout(axes, batch_dim, length_dim, length.sizes, length.width)


def padded_shape(shape: torch.Size, layout: Layout) -> list[int]:
    """The padded tensor's shape, from that of its rows."""
    result = list(shape)
    for dim in layout.dims:
        result[dim] = math.prod(part.width for part in layout.axes[dim])
    return result


def rows_shape(shape: list[int], layout: Layout) -> list[int]:
    """The shape of the rows, from that of the padded tensor."""
    result = list(shape)
    result[layout.length_dim] = 1
    result[layout.batch_dim] = sum(layout.lengths)
    return result


def gather(padded: Tensor, layout: Layout) -> Tensor:
    """A copy of the real rows, one sample after another."""
    rows = _batch_and_length_first(padded, layout)[_places(layout.lengths, padded.device)]
    if layout.batch_dim == layout.length_dim:
        return rows.movedim(0, layout.batch_dim)
    return rows.unsqueeze(1).movedim((0, 1), layout.dims)


def scatter(rows: Tensor, layout: Layout, out: Tensor) -> Tensor:
    """Write the rows to their places in `out`, and zeros to its padding."""
    if layout.batch_dim == layout.length_dim:
        rows = rows.movedim(layout.batch_dim, 0)
    else:
        rows = rows.movedim(layout.dims, (0, 1)).squeeze(1)
    out.zero_()
    _batch_and_length_first(out, layout)[_places(layout.lengths, out.device)] = rows
    return out


def split_samples(rows: Tensor, layout: Layout) -> list[Tensor]:
    """Each sample as it is alone. The batch and the length must be dims of their own."""
    samples = rows.split(layout.lengths, layout.batch_dim)
    return [sample.transpose(*layout.dims) for sample in samples]


def join_samples(samples: list[Tensor], layout: Layout) -> Tensor:
    """The inverse of `split_samples`."""
    return torch.cat([sample.transpose(*layout.dims) for sample in samples], layout.batch_dim)


def _batch_and_length_first(padded: Tensor, layout: Layout) -> Tensor:
    """A view of the shape [B, L, ...]."""
    if layout.batch_dim != layout.length_dim:
        return padded.movedim(layout.dims, (0, 1))
    outer, inner = layout.axes[layout.batch_dim]
    split = padded.movedim(layout.batch_dim, 0).unflatten(0, (outer.width, inner.width))
    return split if outer.is_batch else split.transpose(0, 1)


@lru_cache(maxsize=32)
def _places(lengths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each row's sample and position. They are worked out on the host, so nothing waits."""
    with torch.inference_mode(False):  # they are cached, and autograd can't use inference tensors
        steps = torch.arange(max(lengths), device="cpu")
        is_real = steps < torch.tensor(lengths, device="cpu")[:, None]  # [B, L]
        samples, positions = send(is_real.nonzero().T.contiguous(), device)
        return samples, positions

"""Find each sample's part of a batched tensor, without being told the layout."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

Cut = Callable[[Tensor], list[Tensor]]  # from the batched tensor to one part per sample


def difference(actual: Tensor, expected: Tensor, floor: float = 0.0, finest: float = 1.0) -> float:
    """The largest difference, relative to the largest expected value or to `floor`.

    With `finest` below 1, each value counts by its own size, down to that share of the largest.
    """
    if actual.numel() == 0:
        return 0.0
    actual, expected = (torch.view_as_real(x) if x.is_complex() else x for x in (actual, expected))
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    gaps, sizes = (actual - expected).abs_(), expected.abs()
    if not gaps.max().isfinite():
        same = (actual == expected) | (actual.isnan() & expected.isnan())
        gaps = gaps.nan_to_num(math.inf, math.inf).masked_fill(same, 0)
        sizes = sizes.nan_to_num(0, 0, 0)
    scale = max(sizes.max().item(), floor) or 1
    return (
        gaps.max() / scale if finest == 1 else (gaps / sizes.clamp(scale * finest)).max()
    ).item()


def joined(parts: Iterable[Tensor]) -> Tensor:
    return torch.cat([part.flatten() for part in parts])


def best_cut(
    batched: Tensor, alone: Sequence[Tensor], sides: Sequence[str]
) -> tuple[float, Cut] | None:
    """The way of cutting `batched` that comes closest to `alone`, and how close. None if none fits.

    Wrong values don't match by chance, so a match under any layout shows the right layout.
    """
    expected = joined(alone)
    best = None
    for cut in _cuts(batched.shape, [part.shape for part in alone], sides):
        error = difference(joined(cut(batched.detach())), expected)
        if best is None or error < best[0]:
            best = error, cut
    return best


def _cuts(full: torch.Size, shapes: list[torch.Size], sides: Sequence[str]) -> Iterator[Cut]:
    if all(len(shape) == len(full) - 1 for shape in shapes):  # squeeze() took a batch dim of 1
        for dim in range(len(full)):
            restored = [torch.Size([*shape[:dim], 1, *shape[dim:]]) for shape in shapes]
            yield from _cuts(full, restored, sides) if full[dim] == len(shapes) else ()
    if any(len(s) != len(full) or any(map(int.__gt__, s, full)) for s in shapes):
        return

    count = len(shapes)
    sizes = list(zip(*shapes, strict=True))  # per dim, the size of each sample
    joined = [dim for dim, own in enumerate(sizes) if sum(own) == full[dim]]
    offsets = {dim: [0, *accumulate(sizes[dim])] for dim in joined}
    for side in sides:
        cut = partial(_take, shapes=shapes, side=side)
        for dim in joined:  # stacked, or packed end to end
            yield partial(cut, starts={dim: offsets[dim]})
        if len(joined) > 1:  # block-diagonal
            yield partial(cut, starts=offsets)
        if all(max(own) == size for own, size in zip(sizes, full, strict=True)):
            yield partial(cut, starts={})  # no batch dim, as in a table of positions
        for dim, own in enumerate(sizes):
            block, rest = divmod(full[dim], count)
            if count > 1 and not rest and block >= max(own) and dim not in joined:
                gaps = [0 if side == "right" else block - size for size in own]
                starts = [index * block + gap for index, gap in enumerate(gaps)]
                yield partial(cut, starts={dim: starts})  # [B, L] flattened
                yield partial(
                    cut, starts={dim: [g * count + i for i, g in enumerate(gaps)]}, step=count
                )
    for dim in joined:
        if all(set(own) == {full[d]} for d, own in enumerate(sizes) if d != dim):
            yield partial(_take_time_major, dim=dim, lengths=sizes[dim])


def _take(
    batched: Tensor,
    shapes: list[torch.Size],
    side: str,
    starts: dict[int, list[int]],
    step: int = 1,
) -> list[Tensor]:
    def region(index: int, dim: int, size: int) -> slice:
        if dim in starts:
            return slice(starts[dim][index], starts[dim][index] + size * step, step)
        return slice(size) if side == "right" else slice(batched.shape[dim] - size, None)

    return [
        batched[tuple(region(index, dim, size) for dim, size in enumerate(shape))]
        for index, shape in enumerate(shapes)
    ]


def _take_time_major(batched: Tensor, dim: int, lengths: Sequence[int]) -> list[Tensor]:
    """The layout of `x[mask]` for a time-major x: every first step, then every second one."""
    real = torch.arange(max(lengths))[:, None] < torch.tensor(lengths)  # [L, B]
    owner = real.nonzero()[:, 1].to(batched.device)
    return [batched.index_select(dim, (owner == i).nonzero()[:, 0]) for i in range(len(lengths))]

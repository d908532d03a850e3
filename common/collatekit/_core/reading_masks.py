"""Read the samples' sizes from the lengths or the mask of a batch that is padded already."""

from collections.abc import Sequence
from itertools import combinations

import torch
from torch import Tensor

from .errors import CollateError


def checked_dims(data: Tensor, dims: Sequence[int]) -> list[int]:
    """The padded dims of `data`, counted from its start."""
    if not isinstance(data, Tensor):
        raise CollateError(
            f"the data is a {type(data).__name__}.\nFix: pass the padded tensor, [B, ...]."
        )
    for dim in dims:
        if not 0 < abs(dim) < data.dim():
            raise CollateError(
                f"dim {dim} can't be the padded dim of data that is {list(data.shape)}.\n"
                "Fix: put the batch in dim 0, and name one of the dims after it."
            )
    return [dim % data.dim() for dim in dims]


def sizes_from_lengths(data: Tensor, lengths: Tensor | Sequence[int], dim: int) -> Tensor:
    """int64 [B, 1], on the CPU."""
    lengths = torch.as_tensor(lengths, device="cpu")
    if lengths.shape != (len(data),):
        raise CollateError(
            f"the lengths are {list(lengths.shape)}, and the data is {list(data.shape)}.\n"
            "Fix: give one length for each sample, and put the batch in dim 0 of the data."
        )
    if lengths.dtype == torch.bool or (lengths != lengths.long()).any():
        raise CollateError(
            f"the lengths are no whole numbers: {lengths.tolist()}.\n"
            f"Fix: count the real positions. For shares, use (shares * {data.shape[dim]}).round()."
        )
    for index, length in enumerate(lengths.long().tolist()):
        if not 0 <= length <= data.shape[dim]:
            raise CollateError(
                f"sample {index} has the length {length}, and dim {dim} of {list(data.shape)} has "
                f"{data.shape[dim]} positions.\n"
                "Fix: name the padded dim with dim=. If the samples were cut, cut the lengths too."
            )
    return lengths.to(torch.int64, copy=True)[:, None]


def dims_that_fit(data: Tensor, mask_shape: Sequence[int]) -> list[tuple[int, ...]]:
    """Each choice of dims of `data` that, after the batch dim, have the shape of the mask."""
    if len(mask_shape) < 2 or data.dim() < 2 or len(data) != mask_shape[0]:
        return []
    choices = combinations(range(1, data.dim()), len(mask_shape) - 1)
    return [dims for dims in choices if [data.shape[d] for d in dims] == list(mask_shape[1:])]


def without_broadcast_dims(data: Tensor, mask: Tensor) -> Tensor:
    """A mask of [B, 1, T] or [B, 1, H, W], made to broadcast against `data`, without those 1s."""
    if mask.dim() < 3:
        return mask
    ones = [dim for dim in range(1, mask.dim()) if mask.shape[dim] == 1]
    squeezed = mask.squeeze(ones)
    return squeezed if dims_that_fit(data, squeezed.shape) else mask


def dims_of_mask(data: Tensor, mask: Tensor, dims: Sequence[int] | None) -> Sequence[int]:
    """The dims of `data` that `mask` covers. They are `dims`, if those are given and fit."""
    named = checked_dims(data, dims or ())
    fits = dims_that_fit(data, mask.shape)
    shapes = f"the mask is {list(mask.shape)}, and the data is {list(data.shape)}"
    if not fits:
        raise CollateError(
            f"{shapes}.\n"
            "Fix: give a mask that has the batch dim and the padded dims of the data, and no other."
        )
    choices = " or ".join(f"dims={fit}" for fit in fits)
    if dims is not None:
        if tuple(named) not in fits:
            raise CollateError(
                f"{shapes}, so dims={tuple(dims)} doesn't fit.\n"
                f"Fix: count the dims in the data, whose dim 0 is the batch: {choices}."
            )
        return dims
    if len(fits) > 1:
        raise CollateError(
            f"{shapes}, so it fits in {len(fits)} ways.\nFix: name the padded dims: {choices}."
        )
    return fits[0]


def sizes_from_mask(mask: Tensor) -> tuple[Tensor, str]:
    """The sizes, as int64 [B, padded dims] on the CPU, and the side that the padding is on."""
    mask = mask.detach().cpu()
    real = mask.bool()
    if mask.dtype != torch.bool and (mask != real).any():
        raise CollateError(
            f"the mask holds {mask[mask != real][0].item()}.\n"
            "Fix: give a mask that is 1 or True on real positions, and 0 or False on the padding."
        )
    dims = range(1, real.dim())
    reached = [real.movedim(dim, 1)[..., None].flatten(2).any(2) for dim in dims]  # each [B, width]
    sizes = torch.stack([positions.sum(1) for positions in reached], 1)

    is_right = _fills_the_first_corner(real, sizes)  # [B]
    if is_right.all():
        return sizes, "right"
    is_left = _fills_the_first_corner(real.flip(list(dims)), sizes)
    if is_left.all():
        return sizes, "left"

    if (is_right | is_left).all():
        right, left = int((~is_left).nonzero()[0]), int((~is_right).nonzero()[0])
        raise CollateError(
            f"sample {right} is padded on the right, and sample {left} on the left.\n"
            "Fix: pad all samples on one side."
        )
    index = int((~is_right & ~is_left).nonzero()[0])
    raise CollateError(
        f"the mask of sample {index} has a hole, or padding on both sides.\n"
        "Fix: give a mask that leaves out only the padding, at one end of each sample."
    )


def _fills_the_first_corner(real: Tensor, sizes: Tensor) -> Tensor:
    """For each sample, whether its real positions are the first `sizes` of each dim."""
    inside = real
    for column, width in enumerate(real.shape[1:]):
        shape = [len(real), *[1] * (real.dim() - 1)]
        shape[column + 1] = width
        is_early = torch.arange(width, device="cpu") < sizes[:, column, None]
        inside = inside & is_early.view(shape)
    return inside.flatten(1).sum(1) == sizes.prod(1)

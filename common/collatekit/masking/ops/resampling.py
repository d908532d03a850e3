"""Operations that change the size in ways that depend on the size."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..extent import Extent, find
from ..ragged import each_alone, extents_of, filled, track
from ..table import Func, UnsupportedOperation, handles, name_of
from .reductions import mean


@handles(" ".join(f"adaptive_{kind}_pool{n}d" for kind in ("avg", "max") for n in (1, 2, 3)))
def adaptive_pool(
    func: Func, input: Tensor, output_size: Any, return_indices: bool = False
) -> Tensor:
    dims = range(input.dim() - int(name_of(func)[-2]), input.dim())
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size] * len(dims)
    if dims[0] > 0 and "avg" in name_of(func) and all(type(n) is int and n == 1 for n in sizes):
        return mean(torch.mean, input, dims, keepdim=True)
    fixed = {dim for dim, size in zip(dims, sizes, strict=True) if isinstance(size, int)}
    return _resample(func, input, [output_size], {}, fixed)


@handles(F.interpolate)
def interpolate(func: Func, input: Tensor, size: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    dims = range(2, input.dim())
    sizes = size if isinstance(size, tuple | list) else [size] * len(dims)
    fixed = {dim for dim, size in zip(dims, sizes, strict=False) if isinstance(size, int)}
    return _resample(func, input, [size, *args], kwargs, fixed)


def _resample(
    func: Func, x: Tensor, args: list[Any], kwargs: dict[str, Any], fixed: set[int]
) -> Tensor:
    follows = set(extents_of(x)) or set(range(2, x.dim()))
    if not extents_of(x) and len(x) != len(find((args, kwargs), Extent)[0].values):
        raise UnsupportedOperation("would give a tensor with no batch dim each sample's size")
    return each_alone(func, [x, *args], kwargs, follows - fixed, batched=[x])


@handles("pixel_shuffle pixel_unshuffle channel_shuffle lp_pool1d lp_pool2d lp_pool3d")
def keeps_its_dims(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return each_alone(func, [input, *args], kwargs, extents_of(input))


@handles(F.pad)
def pad(
    func: Func, input: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None
) -> Tensor:
    amounts = {input.dim() - 1 - i // 2: pad[i : i + 2] for i in range(0, len(pad), 2)}
    if any(amounts.pop(0, ())):
        raise UnsupportedOperation("pads the batch dim")
    extents = dict(extents_of(input))
    # Mirroring, cutting, and amounts that vary all start from each sample's own edge.
    if (
        mode != "constant"
        or find(pad, Extent)
        or min(pad, default=0) < 0
        or not abs(value or 0) < 1e9
    ):
        return each_alone(func, [input, pad, mode, value], {}, extents, batched=[input])
    for dim in extents.keys() & amounts.keys():
        extents[dim] = Extent(size + sum(amounts[dim]) for size in extents[dim].values)
    return track(func(filled(input, value or 0, amounts), pad, mode, value), extents)

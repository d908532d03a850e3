"""Padding, interpolation and pooling to a grid. Each sample's own edge says where to read."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.devices import send
from ..axes import Axis, Part, axis_of, has_batch, is_padded, per_sample, positions, replaced
from ..extent import Extent, each, find, for_all, varies
from ..samples import with_leading_batch
from ..symbolic_sizes import widest_float
from ..table import Func, name_of, rule
from ..tensor import (
    axes_of,
    dims_of,
    filled,
    in_order,
    shape_of,
    take,
    with_axes,
    with_safe_padding,
)
from .along import along
from .reductions import reduction
from .windows import global_max


@rule(F.pad)
def pad(
    func: Func, input: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None
) -> Tensor:
    amounts = {input.dim() - 1 - i // 2: pad[i : i + 2] for i in range(0, len(pad), 2)}
    dims = [dim for dim, pair in amounts.items() if find(pair, Extent) or any(pair)]
    x, value = in_order(input, dims), value or 0
    if mode == "constant" and not find(pad, Extent) and min(pad, default=0) >= 0:
        axes = list(axes_of(x))
        for dim in dims:
            axes[dim] = axis_of(shape_of(x)[dim] + sum(amounts[dim]))
        # What is added behind a short sample lies in the batch's own padding.
        x = filled(x, value, [dim for dim in dims if amounts[dim][1]])
        x = with_axes(func(x, pad, mode, value), axes)
    elif mode == "constant" and _can_shift(x, dims, amounts):
        for dim in dims:
            x = _shifted(x, dim, *amounts[dim], value=value)
    else:
        return along(func, dims, (input, pad, mode, value or None), {})
    return x if abs(value) <= 1e4 else with_safe_padding(x, 0)


def _shifted(x: Tensor, dim: int, before: Any, after: Any, *, value: float) -> Tensor:
    """Constant padding in one dim, by amounts that are negative or differ between the samples."""
    size = shape_of(x)[dim]
    axis, steps = _steps(x, dim, size + before + after)
    places = steps - per_sample(before, axes_of(x))
    is_inside = (places >= 0) & (places < per_sample(size, axes_of(x)))
    moved = take(x, dim, places, axis)
    return with_axes(moved.masked_fill(~send(is_inside, x.device), value), axes_of(moved))


def _can_shift(x: Tensor, dims: list[int], amounts: dict[int, Any]) -> bool:
    """Negative amounts cut, and must leave something of every sample."""
    cuts = ([shape_of(x)[dim], *(each(min, n, 0) for n in amounts[dim])] for dim in dims)
    return bool(dims) and has_batch(*axes_of(x)) and all(for_all(sum(cut) > 0) for cut in cuts)


def _steps(x: Tensor, dim: int, size: Any) -> tuple[Axis, Tensor]:
    """The axis that `dim` is to get, and the positions along it."""
    axis = axis_of(size) if type(size) is Extent else ()
    return axis, positions(replaced(axes_of(x), [dim], axis or (Part(int(size)),)), dim)


@rule(" ".join(f"adaptive_{kind}_pool{n}d" for kind in ("avg", "max") for n in (1, 2, 3)))
def adaptive_pool(func: Func, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    dims = dims_of(input, range(-int(name_of(func)[-2]), 0))
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size] * len(dims)
    pooled = [dim for dim, size in zip(dims, sizes, strict=True) if size is not None]
    if pooled and all(size is None or (type(size) is int and size == 1) for size in sizes):
        if "avg" in name_of(func):
            return reduction(torch.mean, input, pooled, keepdim=True)
        return global_max(input, pooled)
    return _each_alone(func, _with_batch(input, sizes), dims, sizes, (output_size,), {})


@rule(F.interpolate)
def interpolate(func: Func, input: Tensor, size: Any = None, **options: Any) -> Tensor:
    dims, factor = list(range(2, input.dim())), options["scale_factor"]
    sizes = size if isinstance(size, tuple | list) else [size] * len(dims)
    x = _with_batch(input, sizes)
    before, after = shape_of(x)[2:], sizes
    if size is None and factor is not None and not find([factor], Extent):
        factors = factor if isinstance(factor, tuple | list) else [factor] * len(dims)
        after = [each(_scaled, n, f) for n, f in zip(before, factors, strict=False)]
    is_mixed = is_padded(*axes_of(x)[2:]) or any(map(varies, after))
    if not (is_mixed and (size is None or factor is None) and _can_gather(x, after, options)):
        return _each_alone(func, x, dims, sizes, (size,), options)

    mode, corners = options["mode"], options["align_corners"]
    # Torch checks the options, and says what autocast makes of the dtype.
    dtype = func(x.new_zeros([1] * x.dim()), 1, mode=mode, align_corners=corners).dtype
    x = in_order(x, dims)
    for dim, n, m in zip(dims, before, after, strict=True):
        x = _nearest(x, dim, n, m) if mode == "nearest" else _linear(x, dim, n, m, bool(corners))
    return with_axes(x.to(dtype), axes_of(x))


def _scaled(size: int, factor: float) -> int:
    """0 unless it is whole. Torch would go by the factor, and not by the two sizes."""
    return int(size * factor) if size * factor % 1 == 0 else 0


def _can_gather(x: Tensor, after: Sequence[Any], options: dict[str, Any]) -> bool:
    """Whether `_nearest` or `_linear` gives exactly what torch does."""
    before, mode = shape_of(x)[2:], options["mode"]
    if options["antialias"] or not (x.is_floating_point() and has_batch(*axes_of(x)[:2])):
        return False
    if len(after) != len(before) or not all(isinstance(m, int) and for_all(m > 0) for m in after):
        return False
    pairs = zip(before, after, strict=True)
    is_nearest = mode == "nearest" and all(for_all(each(_rounds_right, *pair)) for pair in pairs)
    return is_nearest or mode.endswith("linear")


@lru_cache(maxsize=4096)
def _rounds_right(n: int, m: int) -> bool:
    """Torch finds the nearest position in float32, which for a few sizes is one too low."""
    steps = np.arange(m)
    return np.array_equal(np.floor(np.float32(steps) * np.float32(n / m)), steps * n // m)


def _nearest(x: Tensor, dim: int, n: Any, m: Any) -> Tensor:
    """Resize `dim` from each sample's size `n` to its size `m`."""
    axis, steps = _steps(x, dim, m)
    return take(x, dim, steps * per_sample(n, axes_of(x)) // per_sample(m, axes_of(x)), axis)


def _linear(x: Tensor, dim: int, n: Any, m: Any, corners: bool) -> Tensor:
    """The same, with a blend of the two positions on either side."""
    axis, steps = _steps(x, dim, m)
    steps = steps.to(widest_float())
    if corners:
        places = per_sample((n - 1) / each(max, m - 1, 1), axes_of(x)) * steps
    else:
        places = per_sample(n / m, axes_of(x)) * (steps + 0.5) - 0.5
    last = per_sample(n - 1, axes_of(x))
    places = places.clamp(min=0).clamp(max=last)
    low = take(x, dim, places.long(), axis)
    high = take(x, dim, (places + 1).clamp(max=last).long(), axis)
    wide = torch.promote_types(x.dtype, torch.float32)
    share = send(places.frac(), x.device, wide)
    return with_axes(low.to(wide).lerp(high.to(wide), share), axes_of(low))


def _with_batch(x: Tensor, sizes: Sequence[Any]) -> Tensor:
    """A table with a row for each sample has to know that before it gets their own `sizes`."""
    extents = find(sizes, Extent)
    return with_leading_batch(x, len(extents[0].values)) if extents else x


def _each_alone(func: Func, x: Tensor, dims: Any, sizes: Any, args: Any, kwargs: Any) -> Tensor:
    like = list(axes_of(x))
    for dim, n in zip(dims, sizes, strict=False):
        if n is not None:
            like[dim] = axis_of(n) if type(n) is Extent else ()
    return along(func, dims, (x, *args), kwargs, like)

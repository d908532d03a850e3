"""`Ragged`: a padded tensor that knows its axes, and what a rule may do with its padding.

The padding holds any finite values, and no gradient. A rule that would read it fills it first. One
that could enlarge it clears it afterwards, since nothing else keeps it from growing until it
overflows: a model normalises only what is real.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._core.devices import send
from .axes import (
    Axes,
    Axis,
    axis_of,
    has_batch,
    is_padded,
    per_sample,
    real_bits,
    real_mask,
    replaced,
    size_of,
)
from .extent import Shape, varies
from .symbolic_sizes import is_tracing
from .table import UnsupportedOperation
from .views import as_view_of

_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by the size of a float


class Ragged(Tensor):
    """One without a batch, such as `arange(L)`, is shared: each sample has a prefix of it."""

    axes: tuple[Axis, ...]
    deferred: Any = None  # its real rows, while its own memory is unwritten: see real_rows/


class PerSample(Ragged):
    """No batch dim, and yet other values for each sample, as in `linspace(0, 1, L)`."""

    samples: list[Tensor]  # its own values are a stand-in


def with_axes(result: Any, axes: Axes) -> Any:
    """Mark a rule's result, or each tensor in it, as having these axes."""
    if not isinstance(result, Tensor):
        return type(result)([with_axes(part, axes) for part in result])
    if any(axes) or isinstance(result, Ragged):
        # Not as_subclass: that makes a view, and in-place operations on views slow autograd down.
        result.__class__ = Ragged
        result.axes = tuple(axes)  # type: ignore[attr-defined]
    return result


def axes_of(x: Tensor) -> tuple[Axis, ...]:
    return x.axes if isinstance(x, Ragged) else ((),) * x.dim()


def shape_of(x: Tensor) -> Shape:
    return Shape(size_of(axis) if axis else n for axis, n in zip(axes_of(x), x.shape, strict=True))


def dims_of(x: Tensor, dims: int | Iterable[int]) -> list[int]:
    """`dims` counted from the front, for an operation that would mix samples along the batch."""
    return _dims_of(axes_of(x), (dims,) if isinstance(dims, int) else tuple(dims))


@lru_cache(maxsize=256)
def _dims_of(axes: Axes, dims: Sequence[int]) -> list[int]:
    if has_batch(*(axes[dim] for dim in dims)):
        raise UnsupportedOperation("works across the batch dim, which mixes the samples")
    return [dim % len(axes) for dim in dims]


def require_fixed_dims(x: Tensor, dims: int | Iterable[int]) -> list[Axis]:
    """The axes of `x`, for an operation that needs `dims` to have one size in all samples."""
    axes, dims = axes_of(x), dims_of(x, dims)
    for dim in dims:
        if is_padded(axes[dim]):
            raise UnsupportedOperation(
                f"needs one size in dim {dim}, and gets {size_of(axes[dim])!r}"
            )
    return replaced(axes, dims)


def _padded_dims(x: Tensor, dims: Iterable[int] | None) -> list[int]:
    axes = axes_of(x)
    return [dim for dim in (range(len(axes)) if dims is None else dims) if is_padded(axes[dim])]


def filled(x: Tensor, value: float, dims: Iterable[int] | None = None) -> Tensor:
    """Put a number into the padding of a tensor that a handler was given, or has tracked.

    Args:
        x: The tensor, which is not written to.
        value: The number to put there.
        dims: The dims whose padding is filled. The default is all of them.

    Returns:
        A tensor with the same real sizes. It is `x` itself if there is no padding to fill.
    """
    if not (dims := _padded_dims(x, dims)):
        return x
    real = real_mask(axes_of(x), dims, x.device)
    return with_axes(x.where(real, x.new_full((), value)), axes_of(x))


def zeroed(x: Tensor, dims: Iterable[int] | None = None) -> Tensor:
    """The values of `filled(x, 0)`, by a quicker product. In float16, padding may overflow."""
    if not x.is_floating_point() or x.dtype == torch.float16:
        return filled(x, 0, dims)
    dims = _padded_dims(x, dims)
    return x * real_mask(axes_of(x), dims, x.device, x.dtype) if dims else x


def can_clear_in_place(x: Tensor) -> bool:
    """A tracer and `torch.func` would miss a write that autograd isn't told of."""
    return not (is_tracing() or x.is_complex()) and torch.func.debug_unwrap(x) is x


def clear_padding(result: Tensor, axes: Axes) -> Tensor:
    """`with_axes` for a tensor that the rule has just computed, with zeros put into its padding."""
    axes, result = tuple(axes), with_axes(result, axes)
    is_inexact = result.is_floating_point() or result.is_complex()
    if not (is_inexact and is_padded(*axes) and has_batch(*axes)):
        return result
    if not (can_clear_in_place(result) and (bits := _BITS.get(result.element_size()))):
        return filled(result, 0)
    # Ten times as quick as masked_fill_, and unlike a product it clears inf too. The padding gets
    # no gradient, so the backward pass has nothing to do here.
    result.data.view(bits).bitwise_and_(real_bits(axes, result.device, bits))
    return result


def with_safe_padding(x: Tensor, value: float | None = None) -> Tensor:
    """`x` with padding that is safe for log or division, and that stops a NaN gradient."""
    if not has_batch(*axes_of(x)):  # what is padding for one sample is real for another
        return x
    return filled(x, value if value is not None else 0.5 if x.is_floating_point() else 1)


def checked_positions(index: Tensor, size: Any, width: int) -> Tensor:
    """`index` into a dim of that `size`, changed so that torch raises where a sample alone would.

    A position past a sample's end becomes `width`, which is past the padded dim's end as well. So
    nothing is read back from a GPU to find out. On the CPU, the error can name the sizes.
    """
    if not varies(size):
        return index
    is_past = index >= send(per_sample(size, axes_of(index)), index.device)
    if index.is_cpu and not is_tracing() and is_past.any():
        raise UnsupportedOperation("reads past the end of a sample")
    return with_axes(index.masked_fill(is_past, width), axes_of(index))


def real_places(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Where the real positions are, once `dims` are flattened. It is worked out on the host."""
    shape = tuple(n if dim in dims else 1 for dim, n in enumerate(x.shape))
    return _real_places(axes_of(x), shape, x.device, torch.is_inference_mode_enabled())


@lru_cache(maxsize=32)
def _real_places(axes: Axes, shape: Sequence[int], device: Any, inference: bool) -> Tensor:
    return send(real_mask(axes).expand(*shape).flatten().nonzero()[:, 0], device)


def take(x: Tensor, dim: int, places: Tensor, axis: Axis) -> Tensor:
    """Each sample's own `places` along `dim`, which then is `axis`. They broadcast against `x`."""
    shape = [places.shape[d] if d == dim else n for d, n in enumerate(x.shape)]
    index = send(places.clamp(0, x.shape[dim] - 1), x.device).expand(shape)
    return with_axes(x.gather(dim, index), replaced(axes_of(x), [dim], axis))


def regrouped(x: Tensor, dim: int, axis: Axis, real: Tensor | None = None) -> Tensor:
    """`x` with the `real` positions along `dim` moved, in order, to where `axis` has its own."""
    if real is None and not is_padded(axis, axes_of(x)[dim]):
        return with_axes(x.view_as(x), replaced(axes_of(x), [dim], axis))
    real = real_mask(axes_of(x), [dim]) if real is None else real
    real = real.expand([n if d == dim else -1 for d, n in enumerate(x.shape)])
    sources = (~real).argsort(dim=dim, stable=True)
    if is_padded(axis):
        wanted = real_mask(replaced(axes_of(x), [dim], axis), [dim])
        sources = sources.take_along_dim((wanted.cumsum(dim) - 1).clamp(min=0), dim)
    else:
        sources = sources.narrow(dim, 0, int(size_of(axis)))
    return take(x, dim, sources, axis)


def in_order(x: Tensor, dims: Iterable[int]) -> Tensor:
    """`x` with no padding between the real positions of `dims`, as a flattened H x W has."""
    for dim in dims_of(x, dims):
        if len(axis := axes_of(x)[dim]) > 1:
            x = as_view_of(x, regrouped(x, dim, axis_of(size_of(axis))))
    return x

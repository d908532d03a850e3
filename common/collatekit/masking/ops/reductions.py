"""Sums, means and extremes. The padding is filled with a value that changes nothing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.devices import send
from ..axes import Axes, Axis, batch_total, has_batch, is_padded, is_ragged, per_sample, replaced
from ..extent import require_large_enough
from ..samples import call_each, join
from ..table import Func, UnsupportedOperation, name_of, rule
from ..tensor import axes_of, filled, real_places, shape_of, with_axes, with_safe_padding, zeroed
from ..views import notes_on
from .pointwise import pointwise

_NEUTRAL = {
    **dict.fromkeys(("sum", "nansum", "mean", "any", "count_nonzero", "norm", "vector_norm"), 0),
    **dict.fromkeys(("prod", "all"), 1),
    **dict.fromkeys(("amax", "max", "argmax", "logsumexp"), -math.inf),
    **dict.fromkeys(("amin", "min", "argmin"), math.inf),
}
_EXTREMES = ("amax", "max", "argmax", "amin", "min", "argmin")
_NAN_GRADIENT_ON_CONSTANTS = ("norm", "vector_norm", "std", "std_mean")


def dims_in(x: Tensor, args: Sequence[Any], kwargs: Any, at: Any = 0, default: Any = None) -> Any:
    """The `dim` argument, which comes `at` places after the input, as a list. None means all."""
    dim = default
    if at is not None and len(args) > at:
        dim = args[at]
    dim = next((kwargs[name] for name in ("dim", "dims", "axis") if name in kwargs), dim)
    if dim is None or isinstance(dim, bool) or dim in ((), []):  # var(x, True)
        return list(range(x.dim()))
    return sorted(range(x.dim())[d] for d in ([dim] if isinstance(dim, int) else dim))


@rule(" ".join(_NEUTRAL), "var std var_mean std_mean median nanmean")
def reduction(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    name, axes = name_of(func).removeprefix("linalg_"), axes_of(input)
    dims = dims_in(input, args, kwargs, at=1 if "norm" in name else 0)
    reduced = [axes[dim] for dim in dims]
    if has_batch(*reduced) and is_ragged(*replaced(axes, dims)):
        raise UnsupportedOperation("works across the batch dim, which mixes the samples")
    x = with_safe_padding(input) if name in _NAN_GRADIENT_ON_CONSTANTS else input
    if not is_padded(*reduced):
        result = func(x, *args, **kwargs)
        return with_axes(result, _remaining_axes(axes, dims, result))

    has_dim = bool(args or kwargs)
    gives_positions = name.startswith("arg") or (name in ("max", "min", "median") and has_dim)
    if gives_positions and has_batch(*reduced):
        raise UnsupportedOperation("gives a position in the padded batch")
    if name in _EXTREMES and not has_batch(*reduced):
        require_not_empty(input, dims)
    # In merged dims, a position would count the padding that lies between the real values.
    counts_padding = gives_positions and sum(map(len, reduced)) > 1

    if name == "mean":
        result = _mean(func, x, dims, args, kwargs)
    elif name in _NEUTRAL and not (counts_padding or _is_negative_norm(name, args, kwargs)):
        result = func(filled(x, _in_dtype_of(x, _NEUTRAL[name]), dims), *args, **kwargs)
    elif has_batch(*reduced):  # as in any batch, but over real positions
        result = func(_real_rows(x, dims), *args, **kwargs)
    else:
        results = call_each(func, (input, *args), kwargs)
        return join(results, _remaining_axes(axes, dims, results[0]))
    return with_axes(result, _remaining_axes(axes, dims, result))


def _remaining_axes(axes: Axes, dims: list[int], result: Any) -> list[Axis]:
    """The axes of a reduction's `result`, whose number of dims tells whether it kept `dims`."""
    first = result if isinstance(result, Tensor) else result[0]
    if first.dim() == len(axes):
        return replaced(axes, dims)
    return [axis for dim, axis in enumerate(axes) if dim not in dims]


def _is_negative_norm(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """One zero in the padding would make such a norm zero."""
    order = kwargs.get("p", kwargs.get("ord", args[0] if args else None))
    return "norm" in name and isinstance(order, int | float) and order < 0


def _mean(func: Func, x: Tensor, dims: list[int], args: Any, kwargs: dict[str, Any]) -> Tensor:
    """The mean with zeros in the padding, divided by the share of the positions that is real."""
    # `zeroed` multiplies, and the padding of a tensor that was cut may hold a real inf.
    full = filled(x, 0, dims) if notes_on(x).is_cut else zeroed(x, dims)
    mean = func(full, *args, **kwargs)
    padded_count = math.prod(x.shape[dim] for dim in dims)
    count = math.prod(shape_of(x)[dim] for dim in dims)
    if has_batch(*(axes_of(x)[dim] for dim in dims)):
        count = batch_total(count)
    else:
        count = per_sample(count, _remaining_axes(axes_of(x), dims, mean))
    if isinstance(count, Tensor):
        precise = torch.promote_types(mean.dtype, torch.float32)
        share = send(count.to(precise) / padded_count, x.device)
    else:
        share = count / padded_count
    return (mean / share).to(mean.dtype)


def require_not_empty(x: Tensor, dims: Sequence[int]) -> None:
    """An extreme of no values is an error alone. In the batch it would be the padding's."""
    for dim in dims:
        size = shape_of(x)[dim]
        require_large_enough(size > 0, size, dim)


@rule("max min", several=True)
def extreme(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_pair = any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
    return (pointwise if is_pair else reduction)(func, input, *args, **kwargs)


def _in_dtype_of(x: Tensor, value: float) -> float:
    """`value`, or the nearest that `x` can hold in place of an infinity."""
    if x.is_floating_point() or math.isfinite(value):
        return value
    if x.dtype == torch.bool:
        return value > 0
    return torch.iinfo(x.dtype).max if value > 0 else torch.iinfo(x.dtype).min


def _real_rows(x: Tensor, dims: list[int]) -> Tensor:
    """The real positions of `dims`, listed in the first of them."""
    front = list(range(len(dims)))
    rows = x.movedim(dims, front).flatten(0, len(dims) - 1).index_select(0, real_places(x, dims))
    return rows.unflatten(0, [len(rows)] + [1] * (len(dims) - 1)).movedim(front, dims)

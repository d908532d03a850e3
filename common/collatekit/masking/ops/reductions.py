"""Sums, means and extremes. The padding is filled with a value that changes nothing."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.devices import send
from ..axes import Axis, batch_total, has_batch, is_padded, is_ragged, per_sample, replaced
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
# On constant padding, these have a NaN gradient.
_STEEP = ("norm", "vector_norm", "std", "std_mean")


def dims_in(x: Tensor, args: Sequence[Any], kwargs: Any, at: Any = 0, default: Any = None) -> Any:
    """The `dim` argument, which comes `at` places after the input, as a list. None means all."""
    dim = args[at] if at is not None and len(args) > at else default
    dim = next((kwargs[name] for name in ("dim", "dims", "axis") if name in kwargs), dim)
    if dim is None or isinstance(dim, bool) or dim in ((), []):  # var(x, True)
        return list(range(x.dim()))
    return sorted(range(x.dim())[d] for d in ([dim] if isinstance(dim, int) else dim))


@rule(" ".join(_NEUTRAL), "var std var_mean std_mean median nanmean")
def reduction(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    name, axes = name_of(func).removeprefix("linalg_"), axes_of(input)
    dims = dims_in(input, args, kwargs, at=int("norm" in name))
    gone, kept = [axes[dim] for dim in dims], replaced(axes, dims)
    if has_batch(*gone) and is_ragged(*kept):
        raise UnsupportedOperation("works across the batch dim, which mixes the samples")

    if name in _EXTREMES and is_padded(*gone) and not has_batch(*gone):
        require_not_empty(input, dims)

    def remaining(result: Any) -> list[Axis]:
        ndim = (result if isinstance(result, Tensor) else result[0]).dim()
        return kept if ndim == len(kept) else [a for d, a in enumerate(kept) if d not in dims]

    x = with_safe_padding(input) if name in _STEEP else input
    gives_places = name.startswith("arg") or (name in ("max", "min", "median") and (args or kwargs))
    order = kwargs.get("p", kwargs.get("ord", args[0] if args else None))
    if not is_padded(*gone):
        result = func(x, *args, **kwargs)
    elif has_batch(*gone) and gives_places:
        raise UnsupportedOperation("gives a position in the padded batch")
    elif (
        name in _NEUTRAL
        and not (gives_places and sum(map(len, gone)) > 1)
        and not ("norm" in name and isinstance(order, int | float) and order < 0)
    ):
        is_quick = name == "mean" and not notes_on(x).is_cut  # whose padding may hold a real inf
        full = zeroed(x, dims) if is_quick else filled(x, _within(_NEUTRAL[name], x), dims)
        result = func(full, *args, **kwargs)
        if name == "mean":
            real, padded = (math.prod(s[d] for d in dims) for s in (shape_of(x), x.shape))
            real = batch_total(real) if has_batch(*gone) else per_sample(real, remaining(result))
            precise = torch.promote_types(result.dtype, torch.float32)
            is_tensor = isinstance(real, Tensor)
            share = send(real.to(precise) / padded, x.device) if is_tensor else real / padded
            result = (result / share).to(result.dtype)
    elif has_batch(*gone):  # as in any batch, but over real positions
        result = func(_real_rows(x, dims), *args, **kwargs)
    else:
        results = call_each(func, (input, *args), kwargs)
        return join(results, remaining(results[0]))
    return with_axes(result, remaining(result))


def require_not_empty(x: Tensor, dims: Sequence[int]) -> None:
    """An extreme of no values is an error alone. In the batch it would be the padding's."""
    for dim in dims:
        size = shape_of(x)[dim]
        require_large_enough(size > 0, size, dim)


@rule("max min", several=True)
def extreme(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_pair = any(isinstance(value, Tensor) for value in (*args, *kwargs.values()))
    return (pointwise if is_pair else reduction)(func, input, *args, **kwargs)


def _within(value: float, x: Tensor) -> float:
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

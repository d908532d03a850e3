"""Sums, means, extremes and other operations along chosen dims."""

import math
from typing import Any

import torch
from torch import Tensor

from ..ragged import Extents, dims_of, each_alone, extents_of, filled, per_sample, shape_of, track
from ..table import Func, handles, name_of
from .pointwise import pointwise


def _reduce(x: Tensor, dim: Any, keepdim: bool) -> tuple[list[int], Extents]:
    """The dims to reduce, and the extents that remain."""
    dims = dims_of(x, 0 if dim is None or dim in ((), []) else dim)
    return dims, {
        d - (0 if keepdim else sum(gone < d for gone in dims)): extent
        for d, extent in extents_of(x).items()
        if d not in dims
    }


@handles("sum")
def total(
    func: Func, input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    dims, extents = _reduce(input, dim, keepdim)
    return track(filled(input, 0, dims).sum(dims, keepdim, dtype=dtype), extents)


@handles("mean")
def mean(
    func: Func, input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    dims, extents = _reduce(input, dim, keepdim)
    x = filled(input, 0, dims)
    result = x.mean(dims, keepdim, dtype=dtype)
    if x is not input:
        real, padded = (math.prod(shape[d] for d in dims) for shape in (shape_of(input), x.shape))
        result = (result * per_sample(padded / real, result)).to(result.dtype)  # type: ignore[arg-type]
    return track(result, extents)


@handles("amax amin")
def extreme(func: Func, input: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    dims, extents = _reduce(input, dim, keepdim)
    if not input.is_floating_point():
        return _along(func, input, dims, extents, dim=dim, keepdim=keepdim)
    x = filled(input, -torch.inf if name_of(func) == "amax" else torch.inf, dims)
    return track(func(x, dims, keepdim), extents)


@handles("max min")
def extreme_with_index(func: Func, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):  # torch.max(a, b)
        return pointwise(func, input, dim)
    return statistic(func, input, dim, keepdim=keepdim)


@handles("argmax argmin logsumexp median any all")
def statistic(func: Func, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    return _along(func, input, *_reduce(input, dim, keepdim), dim=dim, keepdim=keepdim)


@handles("var std var_mean std_mean")
def spread(
    func: Func,
    input: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Any:
    dims, extents = _reduce(input, None if isinstance(dim, bool) else dim, keepdim)
    correction = int(unbiased) if correction is None else correction
    return _along(func, input, dims, extents, dim=dims, keepdim=keepdim, correction=correction)


@handles(torch.norm, Tensor.norm, torch.linalg.vector_norm)
def norm(
    func: Func,
    input: Tensor,
    p: Any = 2,
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: Any = None,
    ord: Any = None,
) -> Tensor:
    order = ord if ord is not None else 2 if p in ("fro", None) else p
    dims, extents = _reduce(input, dim, keepdim)
    options = {"ord": order, "dim": dims, "keepdim": keepdim, "dtype": dtype}
    if order not in (1, 2):
        return _along(torch.linalg.vector_norm, input, dims, extents, **options)
    return track(torch.linalg.vector_norm(filled(input, 0), **options), extents)


@handles("softmax log_softmax softmin cumsum glu")
def keeps_its_dims(func: Func, input: Tensor, dim: int | None = None, **kwargs: Any) -> Tensor:
    dims = dims_of(input, dim or 0)
    return _along(func, input, dims, extents_of(input), dim=dim, **kwargs)


@handles(torch.nn.functional.normalize)
def normalize(func: Func, input: Tensor, p: float = 2.0, dim: Any = 1, **kwargs: Any) -> Tensor:
    return _along(func, input, dims_of(input, dim), extents_of(input), p=p, dim=dim, **kwargs)


def _along(func: Func, x: Tensor, dims: list[int], extents: Extents, /, **kwargs: Any) -> Any:
    if any(dim in extents_of(x) for dim in dims):
        return each_alone(func, [x], kwargs, extents)
    # Filling also keeps a NaN gradient, such as that of a constant's std, in the padding.
    return track(func(filled(x, 1), **kwargs), extents)

"""`Ragged`: a padded tensor that knows each sample's real size, and the tools of the handlers.

Three things hold for every one, and each handler must keep them so:
dim 0 is the batch; a padded dim is as long as its longest sample, with the padding at its end; and
the padding holds any finite values, so whoever would read it fills it first.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.torch_private import write_count
from .extent import Extent, Shape, find, substitute
from .table import Func, UnsupportedOperation, dispatch, untracked

Extents = dict[int, Extent]  # by dim, counted from the front


class Ragged(Tensor):
    extents: Extents
    # For what the model takes for a view, but that doesn't share just the right positions: the
    # original, and its version at the time.
    false_view: tuple[Tensor, int] | None = None

    @classmethod
    def __torch_function__(
        cls,
        func: Func,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = dispatch(func, args, kwargs or {})
        mark = getattr(args[0], "false_view", None) if args else None
        if mark:  # a view of one is one too
            with untracked():
                for part in find(result, Ragged):
                    if shares_memory(part, args[0]):
                        part.false_view = mark
        return result


def track(result: Any, extents: Extents) -> Any:
    """Mark a handler's result, or each tensor in it, as having these real sizes."""
    if not isinstance(result, Tensor):
        return type(result)([track(part, extents) for part in result])
    if extents or isinstance(result, Ragged):
        # Not as_subclass: that makes a view, and in-place operations on views slow autograd down.
        result.__class__ = Ragged
        result.extents = extents  # type: ignore[attr-defined]
    return result


def extents_of(x: Any) -> Extents:
    if not isinstance(x, Ragged):
        return {}
    if x.false_view and write_count(x.false_view[0]) != x.false_view[1]:
        raise UnsupportedOperation("reads a view of a padded dim, after its original changed")
    return x.extents


def as_false_view(original: Tensor, result: Tensor) -> Tensor:
    """Have writes refused that a true view would carry from either of the two to the other."""
    extents = extents_of(result)
    result.__class__ = Ragged
    vars(result).update(extents=extents, false_view=(original, write_count(original)))
    return result


def shares_memory(a: Tensor, b: Tensor) -> bool:
    """Not by `_base`, which inference mode leaves unset."""
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def check_writable(x: Tensor) -> None:
    if getattr(x, "false_view", None):
        raise UnsupportedOperation("writes to a view that cuts or merges a padded dim")


def shape_of(x: Tensor) -> Shape:
    extents = extents_of(x)
    return Shape(extents.get(dim, size) for dim, size in enumerate(x.shape))


def dims_of(x: Tensor, dims: int | Iterable[int]) -> list[int]:
    """`dims` counted from the front. An operation over the batch dim would mix the samples."""
    result = [dim % x.dim() for dim in ([dims] if isinstance(dims, int) else dims)]
    if 0 in result:
        raise UnsupportedOperation("works across the batch dim, which mixes the samples")
    return result


def without(x: Tensor, dims: int | Iterable[int]) -> Extents:
    """The extents of `x`, for an operation that needs `dims` to have one size in all samples."""
    extents = dict(extents_of(x))
    for dim in dims_of(x, dims):
        if dim in extents and not (extent := extents.pop(dim)).uniform:
            raise UnsupportedOperation(f"needs one size in dim {dim}, and gets {extent!r}")
    return extents


def mask_key(x: Tensor, dims: Iterable[int] | None = None) -> tuple[Any, ...]:
    """All that decides the mask of `x` over `dims`. It starts with () if nothing is padded."""
    extents = extents_of(x)
    wanted = extents if dims is None else set(dims) & set(extents)
    sizes = tuple((dim, extents[dim].values) for dim in sorted(wanted) if not extents[dim].uniform)
    return sizes, x.dim(), x.device, torch.is_inference_mode_enabled()


@lru_cache(maxsize=64)  # a net has few resolutions, and many layers at each
def real_mask(key: tuple[Any, ...], dtype: torch.dtype) -> Tensor:
    """1 on real positions, shaped to broadcast."""
    sizes, ndim, device, _ = key
    mask = torch.ones([1] * ndim, dtype=torch.bool, device="cpu")
    for dim, values in sizes:
        real = torch.arange(max(values), device="cpu") < torch.tensor(values, device="cpu")[:, None]
        mask = mask & real.view(
            [len(values) if d == 0 else -1 if d == dim else 1 for d in range(ndim)]
        )
    return mask.to(device, dtype)


def filled(x: Tensor, value: float, dims: Iterable[int] | None = None) -> Tensor:
    """`x` with `value` in the padding of `dims`. It may be `x` itself."""
    key = mask_key(x, dims)
    if not key[0]:
        return x
    if value == 0 and x.is_floating_point():  # several times faster than where
        return x * real_mask(key, x.dtype)
    return x.masked_fill(~real_mask(key, torch.bool), value)


def per_sample(extent: Extent, like: Tensor) -> Tensor:
    """[B, 1, ...], to broadcast against `like`."""
    dtype = torch.promote_types(like.dtype, torch.float32) if like.is_floating_point() else None
    return torch.tensor(extent.values, dtype=dtype, device=like.device).view(
        -1, *[1] * (like.dim() - 1)
    )


def each_alone(
    func: Func,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    dims: Iterable[int],
    batched: Sequence[Tensor] = (),
) -> Any:
    """The slow way, which is always exact: call `func` on each sample alone, and pad the results.

    `dims` of the result follow the sample's size. `batched` are plain tensors with a batch dim.
    """
    rows = {id(x): _samples(x) for x in (*find((args, kwargs), Ragged), *batched)}
    results = []
    for index in range(len(next(iter(rows.values())))):

        def own(value: Any, index: int = index) -> Any:
            if isinstance(value, Extent):
                return value.values[index]
            return rows[id(value)][index] if id(value) in rows else value

        own_args, own_kwargs = substitute((args, kwargs), (Tensor, Extent), own)
        try:
            results.append(func(*own_args, **own_kwargs))
        except (RuntimeError, IndexError, ValueError) as error:
            raise UnsupportedOperation(f"fails on sample {index} alone: {error}") from error
    if isinstance(results[0], Tensor):
        return _join(results, dims)
    return type(results[0])([_join(parts, dims) for parts in zip(*results, strict=True)])


def _samples(x: Tensor) -> list[Tensor]:
    rows = list(x.split(1))
    for dim, extent in extents_of(x).items():
        rows = [row.narrow(dim, 0, size) for row, size in zip(rows, extent.values, strict=True)]
    return rows


def _join(results: Sequence[Tensor], dims: Iterable[int]) -> Tensor:
    if any(result.dim() != results[0].dim() or result.shape[:1] != (1,) for result in results):
        raise UnsupportedOperation("doesn't keep the batch dim in front")
    sizes = [Extent(column) for column in zip(*(result.shape for result in results), strict=True)]
    declared = {dim % len(sizes) for dim in dims}
    extents = {dim: size for dim, size in enumerate(sizes) if dim in declared or not size.uniform}
    largest = [max(size.values) for size in sizes]

    def padded(result: Tensor) -> Tensor:
        gaps = [full - size for full, size in zip(largest, result.shape, strict=True)]
        return F.pad(result, [amount for gap in reversed(gaps) for amount in (0, gap)])

    return track(torch.cat([padded(result) for result in results]).contiguous(), extents)

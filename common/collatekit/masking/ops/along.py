"""Operations that work along some dims, and treat all the others alike."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fft

from ..axes import Axes, axis_of, is_padded, per_sample, positions, real_mask, replaced, size_of
from ..dispatch import apply
from ..extent import Extent, find, substitute, varies
from ..samples import call_each, join
from ..table import Func, UnsupportedOperation, name_of, named, rule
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
from .layout import listed
from .reductions import dims_in


def along(
    func: Func, dims: Iterable[int], args: Sequence[Any], kwargs: Any, like: Axes | None = None
) -> Any:
    """One call if `dims` of `args[0]` hold no padding, and else one for each sample.

    The result is ragged where `like` is, which by default is as the input.
    """
    x = args[0]
    dims = dims_of(x, dims)
    if like is None:
        like = axes_of(x)
    extents = find((args, kwargs), Extent)
    if is_padded(*(axes_of(x)[dim] for dim in dims)) or any(map(varies, extents)):
        return join(call_each(func, args, kwargs), like)
    args, kwargs = substitute((args, kwargs), Extent, Extent.single)
    result = func(with_safe_padding(x), *args[1:], **kwargs)
    shape = (result if isinstance(result, Tensor) else result[0]).shape
    for dim in dims:
        if like[dim]:  # it stays ragged, though the sizes in this batch are equal
            new_size = size_of(like[dim]) * 0 + shape[dim]
            like = replaced(like, [dim], axis_of(new_size))
    return with_axes(result, like)


# Where the `dim` argument comes after the input, if there is one, and its default.
_DIM_ARGUMENT = {
    **dict.fromkeys(named("softmin glu sort argsort"), (0, -1)),
    **dict.fromkeys(named("topk", fft.fft, fft.ifft, fft.rfft, fft.irfft), (1, -1)),
    **dict.fromkeys(named("roll", F.normalize), (1, None)),
    **dict.fromkeys(named("channel_shuffle local_response_norm"), (None, 1)),
    **dict.fromkeys(named("pixel_shuffle pixel_unshuffle"), (None, (-3, -2, -1))),
    **{getattr(F, f"lp_pool{n}d"): (None, tuple(range(-n, 0))) for n in (1, 2, 3)},
}


@rule(*_DIM_ARGUMENT)
def along_dim(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    dims = dims_in(input, args, kwargs, *_DIM_ARGUMENT[func])
    is_fixed = name_of(func) == "topk" and not find((args, kwargs), Extent)
    like = replaced(axes_of(input), dims) if is_fixed else None
    return along(func, dims, (input, *args), kwargs, like)


@rule("softmax log_softmax")
def softmax(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    dims = dims_of(input, dims_in(input, args, kwargs))
    if not is_padded(*(axes_of(input)[dim] for dim in dims)):
        return with_axes(func(input, *args, **kwargs), axes_of(input))
    result = with_axes(func(for_softmax(input, dims), *args, **kwargs), axes_of(input))
    return filled(result, 0, dims) if "log" in name_of(func) else result


def for_softmax(x: Tensor, dims: Sequence[int]) -> Tensor:
    """-inf in the padding of `dims`. Rows that are padding are 0, since all -inf would give NaN."""
    axes = axes_of(x)
    rows = real_mask(axes, set(range(x.dim())) - set(dims), x.device)
    filler = x.new_zeros(rows.shape).masked_fill(rows, -torch.inf)
    return x.where(real_mask(axes, device=x.device), filler)


@rule("cumsum cumprod cummax cummin logcumsumexp")
def scan(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """It runs from the start, so it reaches the padding last."""
    x = in_order(input, dims_in(input, args, kwargs))
    return with_axes(func(with_safe_padding(x), *args, **kwargs), axes_of(x))


@rule("tril triu tril_ triu_")
def triangle(func: Func, input: Tensor, diagonal: Any = 0) -> Tensor:
    x = in_order(input, [-2, -1])
    if x is not input and name_of(func).endswith("_"):
        raise UnsupportedOperation("writes to dims that were merged")
    return with_axes(func(x, int(diagonal)), axes_of(x))


@rule("flip")
def flip(func: Func, input: Tensor, *arguments: Any, dims: Any = None) -> Tensor:
    for dim in dims_of(input, listed(arguments or [dims])):
        x = in_order(input, [dim])
        axes, size = axes_of(x), shape_of(x)[dim]
        if varies(size):  # each sample is mirrored within its own length
            mirrored = per_sample(size - 1, axes) - positions(axes, dim)
            input = take(x, dim, mirrored, axes[dim])
        else:
            input = with_axes(x.flip(dim), axes)
    return input


@rule(torch.stft, Tensor.stft)
def stft(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    *rows, time = axes_of(input)
    like = [*rows, (), time]  # [B, frequencies, frames]
    if kwargs.get("return_complex") is False:
        like.append(())
    dims_of(input, -1)  # which refuses the batch
    return join(call_each(func, (input, *args), kwargs), like)


@rule("diff", several=True)
def diff(
    func: Func, input: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None
) -> Tensor:
    x = apply(torch.cat, [part for part in (prepend, input, append) if part is not None], dim)
    return along(func, [dim], (x, n, dim), {})

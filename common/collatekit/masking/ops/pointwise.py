"""Operations in which each position is computed on its own, so the padding stays in its place."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._core.torch_private import in_backward_pass
from ..extent import Extent
from ..ragged import Extents, check_writable, extents_of, filled, per_sample, track
from ..table import POSITIONWISE, Func, UnsupportedOperation, handles, name_of


def with_in_place(names: str) -> str:
    return " ".join(f"{name} {name}_" for name in names.split())


def operators(names: str) -> str:
    return " ".join(f"__{name}__ __r{name}__ __i{name}__" for name in names.split())


def broadcast_extents(tensors: Sequence[Tensor]) -> Extents:
    """The result's extents, if the tensors broadcast in the batch as they do for each sample."""
    if len(tensors) == 1:
        return extents_of(tensors[0])
    ndim = max(tensor.dim() for tensor in tensors)
    extents: Extents = {}
    for tensor in tensors:
        for dim, extent in extents_of(tensor).items():
            if tensor.dim() != ndim:
                raise UnsupportedOperation("broadcasts the batch dim against another dim")
            if dim not in extents or max(extents[dim].values) == 1:
                extents[dim] = extent
    # A hand-written backward meets gradients that are padded but not tracked.
    in_backward = in_backward_pass()
    for tensor in tensors:
        for dim, extent in list(extents.items()):
            own, size = extents_of(tensor).get(dim), ([1] * ndim + list(tensor.shape))[dim - ndim]
            if size == 1 or (own is not None and own.values == extent.values):
                continue
            if own is None and max(extent.values) == 1:
                del extents[dim]
            elif own is not None or not (extent.uniform or in_backward):
                other = size if own is None else own
                raise UnsupportedOperation(f"meets the sizes {extent!r} and {other!r} in dim {dim}")
    return extents


@handles(
    with_in_place(
        "add sub subtract mul multiply neg negative abs sign square addcmul lerp floor ceil round "
        "clamp clamp_min clamp_max clip maximum minimum where masked_fill nan_to_num fill zero "
        "copy sin cos tanh sigmoid erf relu relu6 leaky_relu rrelu elu selu celu gelu silu mish "
        "softplus softsign hardtanh hardsigmoid hardswish hardshrink softshrink tanhshrink "
        "logsigmoid threshold dropout dropout1d dropout2d dropout3d alpha_dropout "
        "feature_alpha_dropout bernoulli eq ne lt le gt ge logical_and logical_or logical_not "
        "isnan isinf isfinite zeros_like ones_like full_like empty_like rand_like randn_like"
    ),
    operators("add sub mul and or xor"),
    "__neg__ __abs__ __invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__",
)
def pointwise(func: Func, *args: Any, **kwargs: Any) -> Any:
    values = [*args, *kwargs.values()]
    if func is torch.where and len(values) == 1:
        raise UnsupportedOperation("would list positions in the padding")
    tensors = [value for value in values if isinstance(value, Tensor)]
    extents = broadcast_extents(tensors)
    if _is_in_place(func, kwargs):
        check_writable(tensors[0])
    if Extent in map(type, values):
        args = tuple(_as_tensor(value, tensors) for value in args)
        kwargs = {name: _as_tensor(value, tensors) for name, value in kwargs.items()}
    return track(func(*args, **kwargs), extents)


@handles(
    with_in_place(
        "div divide true_divide floor_divide remainder addcdiv reciprocal sqrt rsqrt pow exp exp2 "
        "expm1 log log2 log10 log1p atan2"
    ),
    operators("truediv div floordiv mod pow"),
)
def pointwise_on_ones(func: Func, *args: Any, **kwargs: Any) -> Any:
    """On the padding these could give inf or NaN, which would reach the gradients."""

    def safe(value: Any) -> Any:
        return track(filled(value, 1), extents_of(value)) if extents_of(value) else value

    operands = [safe(value) for value in args]
    if _is_in_place(func, kwargs) and operands[0] is not args[0]:
        operands[0] = args[0].copy_(operands[0])
    return pointwise(func, *operands, **{name: safe(value) for name, value in kwargs.items()})


@handles("to type type_as float double half bfloat16 long int bool cpu cuda")
@handles("clone contiguous detach data")
def convert(func: Func, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    result = func(input, *args, **kwargs)
    return result if isinstance(result, str) else track(result, extents_of(input))


def _is_in_place(func: Func, kwargs: dict[str, Any]) -> bool:
    name = name_of(func)
    if name.startswith("__"):
        return name.startswith("__i") and name != "__invert__"
    return name.endswith("_") or bool(kwargs.get("inplace"))


def _as_tensor(value: Any, tensors: list[Tensor]) -> Any:
    """A size used as a number, as in `x.sum((2, 3)) / (h * w)`, becomes one number per sample."""
    if not isinstance(value, Extent):
        return value
    if value.uniform:
        return value.single()
    like = max(tensors, key=Tensor.dim)
    if like.dim() < 2 or len(like) != len(value.values) or isinstance(like, nn.Parameter):
        raise UnsupportedOperation(f"combines the sizes {value!r} with a tensor that is no batch")
    return per_sample(value, like)


POSITIONWISE.update([pointwise, pointwise_on_ones, convert])

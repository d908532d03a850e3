"""Operations in which each position is computed on its own, so the padding stays in its place."""

from typing import Any

import torch
from torch import Tensor

from ..._core.devices import send
from ..axes import Axes, has_batch, is_padded, is_ragged, per_sample, real_mask
from ..broadcasting import broadcast
from ..counts import counts_whole_batch, whole_batch_count
from ..extent import Extent, find, substitute
from ..samples import call_each, join
from ..table import POSITIONWISE, Func, UnsupportedOperation, is_in_place, name_of, named, rule
from ..tensor import (
    PerSample,
    Ragged,
    axes_of,
    can_clear_in_place,
    clear_padding,
    with_axes,
    with_safe_padding,
)
from ..views import notes_on


def _forms(names: str) -> set[Func]:
    """Each operation as a function, a method, in place, and as an operator."""
    patterns = ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")
    return set(named(*(pattern.format(name) for name in names.split() for pattern in patterns)))


# These give finite gradients, and values that are hardly larger than what they get.
FINITE_ON_PADDING = _forms(
    "neg negative abs sign floor ceil round trunc zero sin cos atan tanh sigmoid erf relu relu6 "
    "rrelu elu selu celu gelu silu mish softplus softsign hardtanh hardsigmoid hardswish "
    "hardshrink softshrink tanhshrink logsigmoid dropout dropout1d dropout2d dropout3d "
    "alpha_dropout feature_alpha_dropout eq ne lt le gt ge and or xor invert logical_and "
    "logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_not isnan isinf isfinite "
    "zeros_like ones_like rand_like randn_like real imag conj"
)
# These could enlarge the padding, so it is cleared afterwards.
NEEDS_CLEANUP = _forms(
    "add sub subtract rsub mul multiply square addcmul lerp clamp clamp_min clamp_max clip maximum "
    "minimum fill copy leaky_relu threshold normal uniform nan_to_num full_like empty_like complex "
    "masked_fill where"
) | {torch.polar}
# These could give NaN on the padding, or a NaN gradient, so they also get harmless values there.
NEEDS_SAFE_INPUT = _forms(
    "addcdiv reciprocal sqrt rsqrt pow exp exp2 expm1 log log2 log10 log1p logit xlogy logaddexp "
    "tan asin acos atan2 sinh cosh atanh angle bernoulli"
)
DIVISIONS = _forms("div divide true_divide truediv floor_divide floordiv remainder fmod mod")
_TAKE_TENSORS = DIVISIONS | _forms("add sub mul pow eq ne lt le gt ge clamp clip where")
# These take a tensor of no dims for a number, but can't take one number for each sample.
_TAKE_NUMBERS = _forms(
    "uniform normal fill full_like masked_fill nan_to_num leaky_relu threshold hardtanh softplus "
    "elu celu hardshrink softshrink dropout"
)


@rule(*FINITE_ON_PADDING, *NEEDS_CLEANUP, *NEEDS_SAFE_INPUT, *DIVISIONS, several=True)
def pointwise(func: Func, *args: Any, **kwargs: Any) -> Any:
    values = [*args, *kwargs.values()]
    is_activation = func in FINITE_ON_PADDING and len(values) - ("inplace" in kwargs) == 1
    if is_activation and not notes_on(values[0]).is_cut:
        return with_axes(func(*args, **kwargs), axes_of(values[0]))
    if func is torch.where and len(values) == 1:
        raise UnsupportedOperation("would list positions in the padding")
    if func in _TAKE_NUMBERS and any(type(x) is PerSample and x.dim() == 0 for x in values):
        return _with_own_numbers(func, args, kwargs)

    given = [value for value in values if isinstance(value, Tensor)]
    tensors, axes = broadcast(given)
    in_place = is_in_place(func, kwargs)
    if tensors is not given:
        lined_up = iter(tensors)
        values = [next(lined_up) if isinstance(value, Tensor) else value for value in values]
        if in_place and values[0] is not given[0]:
            raise UnsupportedOperation("writes each sample's own values to one tensor")
    has_sizes = Extent in map(type, values) and len(given) == 1
    values = [_as_tensor(v, func, given[0], axes) if type(v) is Extent else v for v in values]

    def call(values: list[Any]) -> Any:
        by_name = dict(zip(kwargs, values[len(args) :], strict=True))
        result = func(*values[: len(args)], **by_name)
        # A size counts in float32 at least, but as a Python number it wouldn't widen the result.
        if has_sizes and result.is_floating_point() and given[0].is_floating_point():
            return result.to(given[0].dtype)
        return result

    if not is_padded(*axes):
        result = call(values)
        return result if in_place and type(result) is not Ragged else with_axes(result, axes)

    may_grow = func not in FINITE_ON_PADDING and has_batch(*axes)
    if in_place and _must_spare_the_padding(func, values[0], may_grow):
        target = values[0]
        values[0] = with_axes(target.clone(), axes_of(target))
        result = call(_with_safe_inputs(func, values))
        target.copy_(result.where(real_mask(axes, device=target.device), target))
        return target

    result = call(_with_safe_inputs(func, values))
    # A function of safe values alone is safe too. The backward pass of sqrt divides by its result.
    is_safe = func in NEEDS_SAFE_INPUT and len(values) == 1
    return clear_padding(result, axes) if may_grow and not is_safe else with_axes(result, axes)


def _with_own_numbers(func: Func, args: Any, kwargs: dict[str, Any]) -> Tensor:
    """One sample at a time, as for noise that is scaled by `torch.tensor(length).sqrt()`."""
    axes = axes_of(args[0]) if args and isinstance(args[0], Tensor) else ()
    if not has_batch(*axes):
        raise UnsupportedOperation("gets a number of its own from each sample")

    def on_a_copy(x: Tensor, *others: Any, **options: Any) -> Tensor:
        result: Tensor = func(x.clone(), *others, **options)
        return result

    result: Tensor = join(call_each(on_a_copy, args, kwargs), axes)
    return pointwise(Tensor.copy_, args[0], result) if is_in_place(func, kwargs) else result


def _must_spare_the_padding(func: Func, target: Tensor, may_grow: bool) -> bool:
    """Whether an in-place operation has to be computed aside, and copied to the real positions."""
    if notes_on(target).is_cut:  # its padding holds real values of the tensor that it was cut from
        return True
    return may_grow and (func in NEEDS_SAFE_INPUT or not can_clear_in_place(target))


def _with_safe_inputs(func: Func, values: list[Any]) -> list[Any]:
    """The arguments, with safe padding wherever `func` could make NaN of it."""
    if func in NEEDS_SAFE_INPUT:
        dividend = None
    elif func in DIVISIONS:
        dividend = 1 if name_of(func).startswith("__r") else 0
    else:
        return values
    return [
        with_safe_padding(value) if type(value) is Ragged and index != dividend else value
        for index, value in enumerate(values)
    ]


def _as_tensor(number: Extent, func: Func, other: Tensor, axes: Axes) -> Any:
    """A size used as a number, as in `x.sum((2, 3)) / (h * w)`, becomes one number per sample."""
    if counts_whole_batch(number, meets_samples=has_batch(*axes)):
        own = whole_batch_count(number, meets_samples=has_batch(*axes))
    elif number.uniform or func not in _TAKE_TENSORS:
        own = number.single()
    else:
        own = per_sample(number, axes)
    if not isinstance(own, Tensor):
        return own
    dtype = torch.result_type(other, number.examples[0])
    dtype = torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int32)
    return send(own, other.device, dtype)


@rule("to type type_as float double half bfloat16 long int bool cpu cuda as_tensor", several=True)
@rule("clone contiguous detach data resolve_conj")
def convert(func: Func, input: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, Tensor):
        raise UnsupportedOperation("makes a tensor of sizes")
    if isinstance(input, PerSample):
        args, kwargs = substitute((args, kwargs), Tensor, lambda other: other.new_empty(0))
        return join(call_each(func, (input, *args), kwargs))
    result = func(input, *args, **kwargs)
    if isinstance(result, str):  # from x.type()
        return result
    return with_axes(result, axes_of(input))


@rule("isin", several=True)
def isin(func: Func, elements: Any, test_elements: Any, **options: Any) -> Tensor:
    if find([test_elements], (Ragged, Extent)) or not isinstance(elements, Tensor):
        raise UnsupportedOperation("looks for its values among those of all samples")
    options.pop("assume_unique", None)  # the batch repeats values that one sample doesn't
    return with_axes(func(elements, test_elements, **options), axes_of(elements))


@rule("__reduce_ex__ __deepcopy__")
def copy_out(func: Func, input: Tensor, *args: Any) -> Any:
    """Pooled features that a hook has kept are saved as the plain tensors that they are."""
    if is_ragged(*axes_of(input)):
        raise UnsupportedOperation("would lose the real sizes")
    return func(input.detach(), *args)


POSITIONWISE.update([pointwise, convert])

"""Follow the plain tensors that are computed from several samples, such as `x.mean()`.

A reduction that names no dims is a *total*. Alone it covers the sample, and in a batch all samples,
and nothing tells which its author meant. As a loss it is returned, and the batch is right. But in
`x - x.mean()` it flows back into the samples, and that is refused.
"""

from enum import IntEnum
from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.nested import leaves
from . import table
from .axes import has_batch
from .extent import Extent, find
from .forward_pass import ForwardPass
from .table import Func, UnsupportedOperation, is_in_place, name_of, named
from .tensor import PerSample, Ragged
from .views import storage_of


class Mixed(IntEnum):
    """How a tensor came from several samples. A result is of its inputs' highest kind."""

    LISTED = 1  # x[mask]
    ACROSS = 2  # x.mean(0)
    COUNT = 3  # mask.sum(), or another total of integers
    TOTAL = 4  # x.mean()


_REDUCTIONS = set(
    named(
        "sum nansum mean nanmean prod max min amax amin aminmax logsumexp count_nonzero argmax "
        "argmin median nanmedian quantile nanquantile var std var_mean std_mean norm vector_norm "
        "dist trace",
        *(getattr(F, name) for name in dir(F) if name.endswith(("_loss", "entropy", "_logits"))),
        F.kl_div,
    )
)
_SELECTIONS = set(named("__getitem__ masked_select"))
_TO_PYTHON = set(named("item __float__ __int__ tolist numpy __array__"))
_TO_TENSOR = set(named("tensor as_tensor new_tensor"))
# Of their other tensor these read only the shape or the dtype, as `new_zeros` does of its own.
_CONVERSIONS = set(named("to type_as expand_as view_as reshape_as"))

FLOWS_BACK = (
    "gives the samples the result of a reduction that names no dims, such as x.mean(). That could "
    "mean one sample, or the whole batch. Name its dims, as in x.mean(dim=(1, 2), keepdim=True), "
    "or run the module alone"
)


def is_watched(func: Func, notes: ForwardPass) -> bool:
    may_mix = notes.batch_size > 1 and (func in _REDUCTIONS or func in _SELECTIONS)
    return may_mix or notes.has_read_a_total or bool(notes.mixed)


def watched_call(call: Func, func: Func, args: Any, kwargs: Any, notes: ForwardPass) -> Any:
    """`call(func, args, kwargs)`, with what it mixes noted, and refused if a total flows back."""
    tensors = _tensors_read_by(func, args, kwargs)
    kind = kind_of(tensors, notes)
    if kind in (Mixed.COUNT, Mixed.TOTAL) and func in _TO_PYTHON:
        notes.has_read_a_total = True
        args = (_nudged(args[0], notes.perturbation), *args[1:])

    result = call(func, args, kwargs)
    outputs = find([args[:1] if is_in_place(func, kwargs) else result], Tensor)
    reaches_samples = any(map(_differs_by_sample, outputs))
    may_pass_numbers_on = func in _TO_TENSOR or (reaches_samples and _is_arithmetic(func))
    if notes.has_read_a_total and may_pass_numbers_on:
        numbers = [x for x in leaves((args, kwargs)) if type(x) is not Extent]
        notes.numbers_after_total += [float(x) for x in numbers if isinstance(x, Real)]
    if reaches_samples:
        _check(func, kind, outputs)
    elif kind := _kind_of_result(func, args, kwargs, tensors, kind):
        for x in outputs:
            _mark(x, kind, notes)
    return result


def _tensors_read_by(func: Func, args: Any, kwargs: Any) -> list[Tensor]:
    """Those whose values count for the result."""
    tensors = find((args, kwargs), Tensor)
    if func in _CONVERSIONS:
        return tensors[:1]
    if name_of(func).startswith("new_"):
        return tensors[1:]
    if func is torch.autograd.grad:  # of a sum, each sample's gradient is its own
        return []
    return tensors


def _differs_by_sample(x: Tensor) -> bool:
    return type(x) is PerSample or (type(x) is Ragged and any(x.axes))


def _mark(x: Tensor, kind: Mixed, notes: ForwardPass) -> None:
    if x.layout is not torch.strided:  # which has no one storage
        return
    if kind is Mixed.COUNT and x.numel() != 1:  # it was used as a size, as in arange(lengths.max())
        return
    is_float_now = kind is Mixed.COUNT and x.is_floating_point()
    notes.mixed[storage_of(x)] = Mixed.TOTAL if is_float_now else kind


def _nudged(total: Tensor, perturbation: float | None) -> Tensor:
    if perturbation is None or total.dtype == torch.bool:
        return total
    precise = total.detach().cpu().double()
    moved = precise + perturbation * (1 + precise.abs())
    return moved if total.is_floating_point() else moved.to(total.dtype)


def _is_arithmetic(func: Func) -> bool:
    return table.HANDLERS.get(func) in table.POSITIONWISE


def kind_of(values: list[Any], notes: ForwardPass) -> Mixed | None:
    if not notes.mixed:
        return None
    plain = [x for x in values if isinstance(x, Tensor) and not isinstance(x, Ragged)]
    kinds = [notes.mixed.get(storage_of(x)) for x in plain if x.layout is torch.strided]
    return max(filter(None, kinds), default=None)


def _check(func: Func, kind: Mixed | None, outputs: list[Tensor]) -> None:
    if kind and PerSample in map(type, outputs):
        raise UnsupportedOperation(
            f"{name_of(func)} combines a value of the whole batch with each sample's own size. To "
            "count the real positions of all samples, use x.numel() or x.size(0) * x.size(1)"
        )
    # A total of integers may be a size, as in x[:, : lengths.max()]. Arithmetic with it is not.
    if kind is Mixed.TOTAL or (kind is Mixed.COUNT and _is_arithmetic(func)):
        raise UnsupportedOperation(f"{name_of(func)} {FLOWS_BACK}")


def _kind_of_result(
    func: Func, args: Any, kwargs: Any, tensors: list[Tensor], kind: Mixed | None
) -> Mixed | None:
    has_samples = any(type(x) is Ragged and has_batch(*x.axes) for x in tensors)
    if func in _REDUCTIONS and (has_samples or kind is Mixed.LISTED):
        if _names_dims(func, args, kwargs):
            return max(Mixed.ACROSS, kind or Mixed.ACROSS)
        return max(Mixed.COUNT, kind or Mixed.COUNT)  # a TOTAL, if the result is a float
    if func in _SELECTIONS and has_samples and any(x.dtype == torch.bool for x in tensors[1:]):
        return max(Mixed.LISTED, kind or Mixed.LISTED)
    return kind


def _names_dims(func: Func, args: Any, kwargs: Any) -> bool:
    name = name_of(func)
    place = 2 if name.endswith(("norm", "quantile")) else 1  # after the order, or the quantile
    dim = args[place] if len(args) > place else kwargs.get("dim", kwargs.get("axis"))
    return type(dim) is int or (isinstance(dim, tuple | list) and len(dim) > 0)

"""Refuse a model in which a reduction over the whole batch flows back into the samples.

A reduction that names no dims, such as `x.mean()`, is a *total*. Alone it covers one sample, in a
batch it covers all of them, and nothing tells which its author meant:

    return (x - target).square().mean()      a loss, which is right over the whole batch
    return x - x.mean()                      each sample would depend on the others: refused
    return x - x.mean(1, keepdim=True)       it names its dims, so it is no total

A total is a plain tensor, and so is what is computed from it. So `watched_call` marks the storage
of each such tensor, and refuses the call in which a marked tensor meets the samples again.

A mark can't follow `.item()` into Python. From then on, the numbers that meet the samples are
listed. The runner repeats the pass with the total slightly changed, to see if they change with it.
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
    """How a plain tensor came from several samples. A result takes its inputs' highest kind."""

    NO = 0
    PACKED = 1  # PackedSequence.data, while each row is known to be one position's own
    SELECTED = 2  # x[mask]
    OVER_NAMED_DIMS = 3  # x.mean(0)
    INTEGER_TOTAL = 4  # mask.sum(), which may serve as a size
    FLOAT_TOTAL = 5  # x.mean()


_TOTALS = {Mixed.INTEGER_TOTAL, Mixed.FLOAT_TOTAL}

_LOSSES = [getattr(F, name) for name in dir(F) if name.endswith(("_loss", "entropy", "_logits"))]
_REDUCTIONS = set(
    named(
        "sum nansum mean nanmean prod max min amax amin aminmax logsumexp count_nonzero argmax "
        "argmin median nanmedian quantile nanquantile var std var_mean std_mean norm vector_norm "
        "dist trace",
        *_LOSSES,
        F.kl_div,
    )
)
_ALONG_A_DIM = set(named("softmax log_softmax cumsum cumprod cummax cummin flip roll sort diff"))
# These take each row of their first tensor by itself, unless they are given its dim.
_ROW_BY_ROW = set(named("linear matmul __matmul__ mm embedding prelu glu softmax log_softmax"))
_NORMS = set(named("layer_norm rms_norm"))
_SELECTIONS = set(named("__getitem__ masked_select"))
_TO_PYTHON = set(named("item __float__ __int__ tolist numpy __array__"))
_TO_TENSOR = set(named("tensor as_tensor new_tensor"))
# Of their second tensor, these read only the shape or the dtype.
_CONVERSIONS = set(named("to type_as expand_as view_as reshape_as"))

FLOWS_BACK = (
    "gives the samples the result of a reduction that names no dims, such as x.mean(). That could "
    "mean one sample, or the whole batch. Name its dims, as in x.mean(dim=(1, 2), keepdim=True), "
    "or run the module alone"
)


def is_watched(func: Func, notes: ForwardPass) -> bool:
    """Whether a call needs `watched_call`. Until the samples have been mixed, few do."""
    may_mix = notes.batch_size > 1 and (func in _REDUCTIONS or func in _SELECTIONS)
    return may_mix or notes.has_read_a_total or bool(notes.mixed)


def watched_call(call: Func, func: Func, args: Any, kwargs: Any, notes: ForwardPass) -> Any:
    """Run `call(func, args, kwargs)` and mark its result, or refuse it if a total flows back."""
    inputs = _tensors_read_by(func, args, kwargs)
    kind = _highest_kind(inputs, notes)
    if kind in _TOTALS and func in _TO_PYTHON:
        notes.has_read_a_total = True
        args = (_perturbed(args[0], notes.perturbation), *args[1:])

    result = call(func, args, kwargs)

    written = args[:1] if is_in_place(func, kwargs) else [result]
    outputs = find(written, Tensor)
    reaches_samples = any(map(_differs_by_sample, outputs))
    may_pass_numbers_on = func in _TO_TENSOR or (reaches_samples and _is_arithmetic(func))
    if notes.has_read_a_total and may_pass_numbers_on:
        notes.numbers_after_total += _python_numbers(args, kwargs)
    if reaches_samples:
        _refuse_flow_back(func, kind, outputs)
    else:
        if kind is Mixed.PACKED and not _keeps_rows(func, args, kwargs, outputs, notes):
            kind = Mixed.SELECTED
        kind = max(kind, _kind_made_by(func, args, kwargs, inputs, kind))
        for x in outputs:
            _mark(x, kind, notes)
    return result


def has_total(values: list[Any], notes: ForwardPass) -> bool:
    """Whether any of the `values` is a total, or was computed from one."""
    return _highest_kind(values, notes) in _TOTALS


def _highest_kind(values: list[Any], notes: ForwardPass) -> Mixed:
    kind = Mixed.NO
    if not notes.mixed:
        return kind
    for x in values:
        if isinstance(x, Tensor) and not isinstance(x, Ragged) and x.layout is torch.strided:
            kind = max(kind, notes.mixed.get(storage_of(x), kind))
    return kind


def _mark(x: Tensor, kind: Mixed, notes: ForwardPass) -> None:
    if kind is Mixed.NO or x.layout is not torch.strided:  # a sparse tensor has no one storage
        return
    if kind is Mixed.INTEGER_TOTAL:
        if x.numel() != 1:  # it has served as a size, as in arange(lengths.max())
            return
        if x.is_floating_point():
            kind = Mixed.FLOAT_TOTAL
    notes.mixed[storage_of(x)] = kind


def _refuse_flow_back(func: Func, kind: Mixed, outputs: list[Tensor]) -> None:
    """For a call whose `outputs` differ by sample, and whose inputs are of that `kind`."""
    if kind is Mixed.NO:
        return
    if any(type(x) is PerSample for x in outputs):
        raise UnsupportedOperation(
            f"{name_of(func)} combines a value of the whole batch with each sample's own size. To "
            "count the real positions of all samples, use x.numel() or x.size(0) * x.size(1)"
        )
    # A total of integers may be a size, as in x[:, : lengths.max()]. In arithmetic it is not.
    if kind is Mixed.FLOAT_TOTAL or (kind is Mixed.INTEGER_TOTAL and _is_arithmetic(func)):
        raise UnsupportedOperation(f"{name_of(func)} {FLOWS_BACK}")


def _kind_made_by(
    func: Func, args: Any, kwargs: Any, inputs: list[Tensor], input_kind: Mixed
) -> Mixed:
    """How this call itself mixes samples."""
    has_samples = any(type(x) is Ragged and has_batch(*x.axes) for x in inputs)
    if func in _REDUCTIONS and (has_samples or input_kind is Mixed.SELECTED):
        if _names_dims(func, args, kwargs):
            return Mixed.OVER_NAMED_DIMS
        return Mixed.INTEGER_TOTAL  # `_mark` raises it to a FLOAT_TOTAL if the result is a float
    if func in _ALONG_A_DIM and input_kind is Mixed.SELECTED and _names_rows(args, kwargs, inputs):
        return Mixed.OVER_NAMED_DIMS
    if func in _SELECTIONS and has_samples and any(x.dtype == torch.bool for x in inputs[1:]):
        return Mixed.SELECTED
    return Mixed.NO


def _keeps_rows(
    func: Func, args: Any, kwargs: Any, outputs: list[Tensor], notes: ForwardPass
) -> bool:
    """Whether a call on packed values is known to make each row from that row alone."""
    inputs = _tensors_read_by(func, args, kwargs)
    packed = [x for x in inputs if _highest_kind([x], notes) is Mixed.PACKED]
    first = packed[0]
    if any(x.shape[:1] != first.shape[:1] for x in outputs):
        return False
    if not is_in_place(func, kwargs) and all(_is_view_of_rows(x, first) for x in outputs):
        return True
    if _is_arithmetic(func) or name_of(func) in ("cat", "concat"):
        return all(x.dim() == outputs[0].dim() for x in packed)  # or the rows are broadcast
    if len(packed) > 1 or first is not inputs[0]:
        return False
    if func in _NORMS:
        return len(args[1]) < first.dim()
    # BatchNorm crosses the batch by design.
    return func is F.batch_norm or (func in _ROW_BY_ROW and not _names_rows(args, kwargs, inputs))


def _is_view_of_rows(view: Tensor, x: Tensor) -> bool:
    if view.layout is not torch.strided:
        return False
    return storage_of(view) == storage_of(x) and view.stride()[:1] == x.stride()[:1]


def _names_dims(func: Func, args: Any, kwargs: Any) -> bool:
    position = 1
    if name_of(func).endswith(("norm", "quantile")):  # the order or the quantile comes first
        position = 2
    dim = args[position] if len(args) > position else kwargs.get("dim", kwargs.get("axis"))
    if isinstance(dim, tuple | list):
        return len(dim) > 0
    return type(dim) is int


def _names_rows(args: Any, kwargs: Any, inputs: list[Tensor]) -> bool:
    """Whether dim 0 is among the arguments. In `x[mask]` it lists the positions of all samples."""
    given = leaves((args[1:], kwargs.get("dim"), kwargs.get("dims")))
    return any(type(dim) is int and dim in (0, -inputs[0].dim()) for dim in given)


def _tensors_read_by(func: Func, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors whose values count for the result."""
    tensors = find((args, kwargs), Tensor)
    if func in _CONVERSIONS:
        return tensors[:1]
    if name_of(func).startswith("new_"):  # x.new_zeros(3) takes only the dtype and device of x
        return tensors[1:]
    if func is torch.autograd.grad:  # of a sum, each sample's gradient is its own
        return []
    return tensors


def _differs_by_sample(x: Tensor) -> bool:
    return type(x) is PerSample or (type(x) is Ragged and any(x.axes))


def _is_arithmetic(func: Func) -> bool:
    return table.HANDLERS.get(func) in table.POSITIONWISE


def _python_numbers(args: Any, kwargs: Any) -> list[float]:
    values = leaves((args, kwargs))
    return [float(x) for x in values if type(x) is not Extent and isinstance(x, Real)]


def _perturbed(total: Tensor, perturbation: float | None) -> Tensor:
    if perturbation is None or total.dtype == torch.bool:
        return total
    precise = total.detach().cpu().double()  # half precision would round a small change away
    moved = precise + perturbation * (1 + precise.abs())
    return moved if total.is_floating_point() else moved.to(total.dtype)

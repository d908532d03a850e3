"""Position-wise calls on real rows. Each rule returns None to leave a call to its rule in `ops/`.

A linear layer or an embedding starts to work on rows if that saves enough. The other rules only
carry on with a tensor that is deferred already.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..axes import Axes
from ..extent import Extent, find
from ..table import Func, row_rule
from ..tensor import PerSample, Ragged, axes_of
from .deferred import from_rows, is_deferred, rows_of, written
from .layout import Layout, layout_of, padded_shape

# To be worth the copies, this share of the rows must be padding, and skipping them must save this
# many multiplications. An accelerator does so many in the time that Python takes to gather them.
LEAST_PADDING = 0.1
LEAST_SAVED_ON_CPU = 2**23
LEAST_SAVED_ON_ACCELERATOR = 2**33
_MULTIPLICATIONS_PER_COPY = 32  # what a CPU does in the time that it takes to write one value


def layout_to_start(x: Tensor, work_per_row: int) -> Layout | None:
    """The layout of `x`, if a call that does this much for each row should work on real rows."""
    layout = layout_of(x.axes) if type(x) is Ragged else None
    if layout is None or is_deferred(x):
        return layout
    rows = len(layout.lengths) * layout.width
    padding = rows - sum(layout.lengths)
    least_saved = LEAST_SAVED_ON_CPU if x.is_cpu else LEAST_SAVED_ON_ACCELERATOR
    if padding < LEAST_PADDING * rows or padding * work_per_row < least_saved:
        return None
    return layout


def deferred_layout(x: Any, dims: Sequence[Any] = ()) -> Layout | None:
    """The layout of `x`, if it is deferred, and `dims` are neither its batch nor its length."""
    if not is_deferred(x):
        return None
    for dim in dims:
        if type(dim) is not int or not -x.dim() <= dim < x.dim() or x.axes[dim]:
            return None
    return layout_of(x.axes)


def is_plain(*values: Any) -> bool:
    """Whether they are the same for all samples, as weights and settings are."""
    return not find(values, (Ragged, Extent))


def _layout_for_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Layout | None:
    if not is_plain(weight, bias) or weight.dim() != 2 or x.dim() < 2 or axes_of(x)[-1]:
        return None
    if bias is not None and bias.dim() > 1:
        return None
    return layout_to_start(x, weight.numel())


@row_rule(F.linear)
def linear(func: Func, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if layout := _layout_for_product(input, weight, bias):
        return from_rows(func(rows_of(input, layout), weight, bias), layout)
    return None


@row_rule("matmul __matmul__ mm")
def matmul(func: Func, input: Tensor, other: Tensor) -> Tensor | None:
    if layout := _layout_for_product(input, other, None):
        return from_rows(func(rows_of(input, layout), other), layout)
    return None


@row_rule("addmm")
def addmm(func: Func, input: Tensor, mat1: Tensor, mat2: Tensor) -> Tensor | None:
    if layout := _layout_for_product(mat1, mat2, input):
        return from_rows(func(input, rows_of(mat1, layout), mat2), layout)
    return None


@row_rule(F.embedding)
def embedding(func: Func, input: Tensor, weight: Tensor, **options: Any) -> Tensor | None:
    # These options count the lookups of each sample on its own.
    if options["max_norm"] or options["scale_grad_by_freq"] or not is_plain(weight, options):
        return None
    if layout := layout_to_start(input, weight.shape[-1] * _MULTIPLICATIONS_PER_COPY):
        rows = func(rows_of(input, layout), weight, **options)
        return from_rows(rows, layout._replace(axes=(*layout.axes, ())))
    return None


_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "neg")


@row_rule(*_ARITHMETIC, *(f"__{name}__ __r{name}__" for name in _ARITHMETIC))
@row_rule("relu relu6 leaky_relu elu gelu silu mish softplus sigmoid tanh erf exp log sin cos")
@row_rule("abs square sqrt rsqrt clamp dropout masked_fill")
def pointwise(func: Func, *args: Any, **kwargs: Any) -> Tensor | None:
    tensors = [x for x in args if isinstance(x, Tensor)]
    first = next(filter(is_deferred, tensors), None)
    if first is None or kwargs.get("inplace") or find(kwargs.values(), Tensor):
        return None
    layout = deferred_layout(first)
    if layout is None or find((args, kwargs), Extent):
        return None
    if not all(broadcasts_to(x, layout.axes) for x in tensors):
        return None
    operands = [_broadcast_rows(x, layout) if isinstance(x, Tensor) else x for x in args]
    rows = func(*operands, **kwargs)
    if rows is operands[0]:  # as from dropout in evaluation
        return args[0]
    return from_rows(rows, layout, like=first)


def broadcasts_to(x: Tensor, axes: Axes) -> bool:
    """Whether each dim of `x` has the axis that it meets from the right, or else the size 1."""
    if type(x) is PerSample or x.dim() > len(axes):
        return False
    wanted = axes[len(axes) - x.dim() :]
    for size, own, axis in zip(x.shape, axes_of(x), wanted, strict=True):
        if own != axis and (own or size != 1):
            return False
    return True


def _broadcast_rows(x: Tensor, layout: Layout) -> Tensor:
    """The rows of `x`, as if it had a value for each position. A weight needs none."""
    if axes_of(x) == layout.axes:
        return rows_of(x, layout)
    if type(x) is not Ragged:
        return x
    shape = torch.Size([1] * (len(layout.axes) - x.dim()) + list(x.shape))
    return rows_of(written(x).expand(padded_shape(shape, layout)), layout)


@row_rule("to type_as float double half bfloat16")
def convert(func: Func, input: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    layout = deferred_layout(input)
    if layout is None or "memory_format" in kwargs:
        return None
    rows = rows_of(input, layout)
    converted = func(rows, *args, **kwargs)
    return input if converted is rows else from_rows(converted, layout, like=input)


@row_rule("contiguous")
def contiguous(func: Func, input: Tensor) -> Tensor | None:
    if layout := deferred_layout(input):
        return input if input.is_contiguous() else from_rows(rows_of(input, layout), layout)
    return None


@row_rule("layer_norm rms_norm")
def layer_norm(
    func: Func, input: Tensor, normalized_shape: Sequence[Any], *args: Any, **kwargs: Any
) -> Tensor | None:
    layout = deferred_layout(input, range(-len(normalized_shape), 0))
    if layout is None or not is_plain(normalized_shape, args, kwargs):
        return None
    return from_rows(func(rows_of(input, layout), normalized_shape, *args, **kwargs), layout)


@row_rule("mean sum")
def reduce(func: Func, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    """Over one fixed dim, as in a norm that is written out by hand."""
    layout = deferred_layout(input, [dim])
    if layout is None or not keepdim:
        return None
    return from_rows(func(rows_of(input, layout), dim, keepdim=True), layout)


@row_rule("softmax log_softmax")
def softmax(func: Func, input: Tensor, dim: Any = None, **options: Any) -> Tensor | None:
    if layout := deferred_layout(input, [dim]):
        return from_rows(func(rows_of(input, layout), dim, **options), layout)
    return None


@row_rule("cat")
def cat(func: Func, tensors: Sequence[Tensor], dim: int = 0) -> Tensor | None:
    layout = deferred_layout(tensors[0], [dim])
    if layout is None or any(type(x) is not Ragged or x.axes != layout.axes for x in tensors):
        return None
    return from_rows(func([rows_of(x, layout) for x in tensors], dim), layout)


@row_rule(F.cross_entropy, F.nll_loss)
def by_class(func: Func, input: Tensor, target: Tensor, **options: Any) -> Tensor | None:
    layout = deferred_layout(input, [1])
    if layout is None or type(target) is not Ragged or not is_plain(options):
        return None
    targets = layout_of(target.axes)
    if targets is None or targets.axes != layout.axes[:1] + layout.axes[2:]:
        return None
    if options["size_average"] is not None or options["reduce"] is not None:
        return None
    loss = func(rows_of(input, layout), rows_of(target, targets), **options)
    return from_rows(loss, targets) if options["reduction"] == "none" else loss

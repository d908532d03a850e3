"""Matrix products. A ragged dim that is summed over needs zeros in its padding."""

import re
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..axes import Axis, has_batch, is_padded, is_ragged
from ..broadcasting import Labels, from_right, line_up
from ..dispatch import apply
from ..table import Func, UnsupportedOperation, rule
from ..tensor import Ragged, axes_of, clear_padding, filled, require_fixed_dims, with_axes


def contract(
    tensors: Sequence[Tensor], labels: Sequence[Labels], output: Labels
) -> tuple[list[Tensor], list[Axis]]:
    """The operands, made ready for the product, and the axes of its result."""
    lined, found = line_up(tensors, labels)
    tensors, axes = list(lined), [found[label] for label in output]
    for label, axis in found.items():
        if label in output:
            continue
        if has_batch(axis) and is_ragged(*axes):
            raise UnsupportedOperation("sums across the batch dim, which mixes the samples")
        if is_padded(axis):
            _zero_one_operand(tensors, labels, label)
    return tensors, axes


def _zero_one_operand(tensors: list[Tensor], labels: Sequence[Labels], label: Hashable) -> None:
    """One zero is enough in a product. So only the smallest operand with that label is filled."""
    # Dims count from the end, since `line_up` may have added some in front.
    dims = {i: names.index(label) - len(names) for i, names in enumerate(labels) if label in names}
    padded = [i for i, dim in dims.items() if is_padded(axes_of(tensors[i])[dim])]
    index = min(padded, key=lambda i: (not has_batch(*axes_of(tensors[i])), tensors[i].numel()))
    tensors[index] = filled(tensors[index], 0, [dims[index]])


@rule(F.linear, several=True)
def linear(func: Func, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (isinstance(weight, Ragged) or isinstance(bias, Ragged) or axes_of(input)[-1]):
        result = func(input, weight, bias)
        return clear_padding(result, axes_of(input)[: result.dim()])  # a 1-D weight takes a dim off
    product = matmul(torch.matmul, input, apply(Tensor.t, weight))
    return product if bias is None else apply(torch.add, product, bias)


@rule("matmul bmm mm mv dot __matmul__", several=True)
def matmul(func: Func, input: Tensor, other: Tensor) -> Tensor:
    rows = ["row"] if input.dim() > 1 else []
    columns = ["column"] if other.dim() > 1 else []
    labels = [from_right(input.dim(), *rows, "inner"), from_right(other.dim(), "inner", *columns)]
    output = (*range(-max(input.dim(), other.dim()), -2), *rows, *columns)
    tensors, axes = contract([input, other], labels, output)
    return clear_padding(func(*tensors), axes)


@rule("addmm baddbmm", several=True)
def add_product(
    func: Func, input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    product = matmul(torch.matmul, batch1, batch2)
    if alpha != 1:
        product = apply(torch.mul, product, alpha)
    bias = apply(Tensor.to, input, product.dtype)  # as autocast would
    return apply(torch.add, product, bias, alpha=beta) if beta else product


@rule("cdist", several=True)
def cdist(func: Func, x1: Tensor, x2: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    for x in (x1, x2):
        require_fixed_dims(x, -1)
    labels = [from_right(x1.dim(), "row", "inner"), from_right(x2.dim(), "column", "inner")]
    output = from_right(max(x1.dim(), x2.dim()), "row", "column")
    tensors, axes = contract([x1, x2], labels, output)
    # Not cleared in place, since the backward pass divides by the distances.
    return filled(with_axes(func(*tensors, *args, **kwargs), axes), 0)


@rule("outer", several=True)
def outer(func: Func, input: Tensor, vec2: Tensor) -> Tensor:
    return einsum(torch.einsum, "i,j->ij", input, vec2)


@rule("einsum", several=True)
def einsum(func: Func, equation: str, *operands: Any) -> Tensor:
    tensors = operands[0] if isinstance(operands[0], tuple | list) else operands
    inputs, arrow, output = str(equation).replace(" ", "").partition("->")
    if not arrow:  # the output then has the letters that occur once
        letters = [letter for letter in re.findall(r"\w", inputs) if inputs.count(letter) == 1]
        output = "..." + "".join(sorted(letters))
    terms = inputs.split(",")
    spans = [x.dim() - len(term.replace("...", "")) for x, term in zip(tensors, terms, strict=True)]
    labels = list(map(_labels_of, terms, spans))
    tensors, axes = contract(tensors, labels, _labels_of(output, max(spans)))
    result = func(equation, *tensors)
    if len(tensors) == 1:  # the result may be a view, which mustn't be written to
        return with_axes(result, axes)
    return clear_padding(result, axes)


def _labels_of(term: str, span: int) -> Labels:
    """One term of an einsum, in which "..." stands for `span` dims."""
    before, dots, after = term.partition("...")
    middle = [f"...{dim}" for dim in range(-span, 0)] if dots else []
    return (*before, *middle, *after)

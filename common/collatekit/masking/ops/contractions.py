"""Matrix products. A ragged dim that is summed over needs zeros in its padding."""

import re
from collections.abc import Sequence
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
            # One zero is enough in a product. Dims count from the end, as some may have been added.
            places = [
                (index, names.index(label) - len(names))
                for index, names in enumerate(labels)
                if label in names
            ]
            places = [(i, dim) for i, dim in places if is_padded(axes_of(tensors[i])[dim])]
            index, dim = min(places, key=lambda place: _cost(tensors[place[0]]))
            tensors[index] = filled(tensors[index], 0, [dim])
    return tensors, axes


def _cost(x: Tensor) -> tuple[bool, int]:
    return not has_batch(*axes_of(x)), x.numel()


@rule(F.linear, several=True)
def linear(func: Func, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not (isinstance(weight, Ragged) or isinstance(bias, Ragged) or axes_of(input)[-1]):
        return clear_padding(
            func(input, weight, bias), axes_of(input)[: input.dim() - 2 + weight.dim()]
        )
    product = matmul(torch.matmul, input, apply(Tensor.t, weight))
    return product if bias is None else apply(torch.add, product, bias)


@rule("matmul bmm mm mv dot __matmul__", several=True)
def matmul(func: Func, input: Tensor, other: Tensor) -> Tensor:
    rows, columns = ("row",) * (input.dim() > 1), ("column",) * (other.dim() > 1)
    labels = [from_right(input.dim(), *rows, "inner"), from_right(other.dim(), "inner", *columns)]
    output = (*range(-max(input.dim(), other.dim()), -2), *rows, *columns)
    tensors, axes = contract([input, other], labels, output)
    return clear_padding(func(*tensors), axes)


@rule("addmm baddbmm", several=True)
def add_product(
    func: Func, input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    product = matmul(torch.matmul, batch1, batch2)
    product = product if alpha == 1 else apply(torch.mul, product, alpha)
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
    inputs, arrow, result = str(equation).replace(" ", "").partition("->")
    terms = inputs.split(",")
    spans = [x.dim() - len(term.replace("...", "")) for x, term in zip(tensors, terms, strict=True)]
    if not arrow:
        result = "..." + "".join(
            sorted(c for c in re.findall(r"\w", inputs) if inputs.count(c) == 1)
        )

    def labels(term: str, span: int) -> Labels:
        before, dots, after = term.partition("...")
        return (*before, *(f"...{n}" for n in range(-span * bool(dots), 0)), *after)

    tensors, axes = contract(tensors, list(map(labels, terms, spans)), labels(result, max(spans)))
    result = func(equation, *tensors)
    return (
        clear_padding(result, axes) if len(tensors) > 1 else with_axes(result, axes)
    )  # which may be a view

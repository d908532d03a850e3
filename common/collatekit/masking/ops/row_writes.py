"""`x[arange(B), positions] = value`, with which a model marks where each of its samples ends."""

from typing import Any

import torch
from torch import Tensor

from ..axes import batch_dim
from ..dispatch import apply
from ..table import Func, rule
from ..tensor import axes_of, shape_of, with_axes
from .indexing import getitem, setitem
from .pointwise import pointwise


@rule("__setitem__", several=True)
def write_in_each_row(func: Func, input: Tensor, index: Any, value: Any) -> None:
    if not _is_one_position_per_row(input, index):
        return setitem(func, input, index, value)
    # Reading those positions checks that the rows are in order, and that each position is real.
    old = getitem(Tensor.__getitem__, input, index)  # [B, ...]
    write = Tensor.copy_ if isinstance(value, Tensor) else Tensor.fill_
    new = pointwise(write, with_axes(old.detach().clone(), axes_of(old)), value)

    length, trailing = shape_of(input)[1], [1] * (input.dim() - 2)
    places = index[1].to(input.device).view(-1, 1, *trailing)  # [B, 1, ...]
    places = with_axes(places, [axes_of(input)[0], *[()] * (input.dim() - 1)])
    places = apply(torch.remainder, places, length)  # since a negative one counts from the end
    steps = torch.arange(input.shape[1], device=input.device).view(1, -1, *trailing)
    is_written = with_axes(steps == places, [*axes_of(input)[:2], *[()] * len(trailing)])
    whole = apply(torch.where, is_written, apply(Tensor.unsqueeze, new, 1), input)
    pointwise(Tensor.copy_, input, whole)
    return None


def _is_one_position_per_row(x: Tensor, index: Any) -> bool:
    if not (isinstance(index, tuple) and len(index) == 2 and batch_dim(axes_of(x)) == 0):
        return False
    if len(axes_of(x)) < 2 or len(axes_of(x)[1]) > 1:
        return False
    return all(
        isinstance(part, Tensor) and part.dtype != torch.bool and part.shape == (len(x),)
        for part in index
    )

"""Keep a result as real rows, and write its padded form only when a call needs that.

The model always gets a `Ragged` of the padded shape, with its place in the autograd graph. But that
tensor's memory is still unwritten, and its values are in `x.deferred.rows`. The next position-wise
call takes them from there, so a whole Transformer layer may pass without a padded copy.

Any other call writes the memory first, and from then on the tensor and all its views are ordinary.
So a write in place can't leave stale rows behind. What is still unwritten when the forward pass
ends is written then.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from .. import torch_private
from ..axes import Axes
from ..tensor import Ragged, with_axes
from ..views import check_fresh
from .layout import Layout, gather, padded_shape, scatter


@dataclass
class _Status:
    """Apart from `_Memory`, since the autograd graph holds on to it until the backward pass."""

    is_written: bool = False


class _Memory:
    """The memory of one padded result, which its views share."""

    def __init__(self, padded: Tensor, rows: Tensor, layout: Layout) -> None:
        self.status = _Status()
        # Through `.data`, or autograd would count the write as a change to the result.
        self.padded, self.rows, self.layout = padded.data, rows.detach(), layout

    def write(self) -> None:
        if self.status.is_written:
            return
        with torch.inference_mode():  # which may write to tensors that were made in either mode
            scatter(self.rows, self.layout, out=self.padded)
        self.status.is_written = True
        del self.rows


class Deferred(NamedTuple):
    memory: _Memory
    rows: Tensor


_UNWRITTEN: ContextVar[WeakSet[_Memory] | None] = ContextVar("unwritten", default=None)


@contextmanager
def deferring() -> Iterator[None]:
    """Inside, results may stay unwritten. Those that are still in use at the end are written."""
    is_watched = torch_private.has_function_modes()  # such a mode may read any result
    token = _UNWRITTEN.set(None if is_watched else WeakSet())
    try:
        yield
    finally:
        write_all()
        _UNWRITTEN.reset(token)


def can_defer() -> bool:
    """Not inside a checkpoint, whose second run must make the same calls as its first."""
    if _UNWRITTEN.get() is None:
        return False
    return not (torch_private.in_backward_pass() or torch_private.has_saved_tensor_hooks())


def is_deferred(x: Any) -> bool:
    if type(x) is not Ragged or x.deferred is None:
        return False
    return not x.deferred.memory.status.is_written


def write(x: Ragged) -> None:
    """Make `x` an ordinary padded tensor, if it isn't one yet."""
    if x.deferred is not None:
        x.deferred.memory.write()
        x.deferred = None


def written(x: Tensor) -> Tensor:
    """`x`, with values that a rule may read."""
    if type(x) is Ragged:
        write(x)
    check_fresh(x)
    return x


def write_all() -> None:
    """For code that is about to read padded tensors without going through dispatch."""
    unwritten = _UNWRITTEN.get()
    while unwritten:
        with torch_private.NoTorchFunction():
            unwritten.pop().write()


def rows_of(x: Any, layout: Layout) -> Tensor:
    """The real rows of `x`, which are not to be written to."""
    if is_deferred(x):
        return _TakeRows.apply(x, x.deferred.rows, layout, x.deferred.memory.status)
    return _TakeRows.apply(written(x), None, layout, _Status(is_written=True))


def from_rows(rows: Tensor, layout: Layout, like: Tensor | None = None) -> Tensor:
    """The padded tensor that has these rows. Its dims lie in memory as those of `like` do."""
    padded = with_axes(_PlaceRows.apply(rows, layout, _stride_order(like, rows)), layout.axes)
    memory = _Memory(padded, rows, layout)
    if can_defer():
        _UNWRITTEN.get().add(memory)  # type: ignore[union-attr]
        padded.deferred = Deferred(memory, rows)
    else:
        memory.write()
    return padded


def as_deferred_view(x: Any, view: Tensor, rows: Tensor, axes: Axes) -> Tensor:
    """Mark `view`, a view of the deferred `x`, whose `rows` are the same view of `x`'s rows."""
    result = with_axes(view, axes)
    result.deferred = Deferred(x.deferred.memory, rows)
    return result


def _stride_order(like: Tensor | None, rows: Tensor) -> list[int]:
    """The dims from the outermost in memory to the innermost. Pointwise calls keep that order."""
    dims = list(range(rows.dim()))
    if like is None or like.dim() != rows.dim() or like.is_contiguous():
        return dims
    return sorted(dims, key=like.stride, reverse=True)


class _PlaceRows(torch.autograd.Function):
    """Rows to padded. It only reserves the memory, which `_Memory.write` fills."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, layout: Layout, stride_order: list[int]) -> Tensor:
        ctx.layout = layout
        ctx.set_materialize_grads(False)
        shape = padded_shape(rows.shape, layout)
        return torch.empty_permuted(shape, stride_order, dtype=rows.dtype, device=rows.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None
        with torch_private.NoTorchFunction():
            return gather(gradient, ctx.layout), None, None


class _TakeRows(torch.autograd.Function):
    """Padded to rows. The gradient has two ways back, and gives the same result on either.

    If the padded tensor was never written, nothing has looked at it, and the gradient goes straight
    to the rows. Otherwise it passes through the padded tensor, where a hook may be waiting.
    """

    @staticmethod
    def forward(
        ctx: Any, padded: Tensor, rows: Tensor | None, layout: Layout, status: _Status
    ) -> Tensor:
        ctx.layout, ctx.status = layout, status
        ctx.set_materialize_grads(False)
        return gather(padded, layout) if rows is None else rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None or not ctx.status.is_written:
            return None, gradient, None, None
        with torch_private.NoTorchFunction():
            padded = gradient.new_empty(padded_shape(gradient.shape, ctx.layout))
            return scatter(gradient, ctx.layout, out=padded), None, None, None

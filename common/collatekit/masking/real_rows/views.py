"""Views of a deferred tensor. Each is taken twice: of the unwritten memory, and of the rows."""

from typing import Any

from torch import Tensor

from ..axes import Part, axis_of
from ..ops import layout as padded_rules
from ..reshaping import reshaped
from ..table import Func, row_rule
from ..tensor import axes_of
from .deferred import as_deferred_view, from_rows, rows_of
from .layout import layout_of, rows_shape
from .rules import deferred_layout, is_plain


@row_rule("permute transpose")
def permute(func: Func, input: Any, *args: Any, **kwargs: Any) -> Tensor | None:
    if deferred_layout(input) is None:
        return None
    view = padded_rules.permute(func, input, *args, **kwargs)
    return as_deferred_view(input, view, func(input.deferred.rows, *args, **kwargs), axes_of(view))


@row_rule("view reshape")
def reshape(func: Func, input: Any, *arguments: Any) -> Tensor | None:
    layout = deferred_layout(input)
    if layout is None or not arguments:
        return None
    sizes = padded_rules.listed_sizes(arguments)
    if not all(isinstance(size, int) for size in sizes):  # as in x.view(torch.int32)
        return None
    wanted = tuple(axis_of(size) or (Part(int(size)),) for size in sizes)
    axes, shape, is_direct = reshaped(input.axes, tuple(input.shape), wanted)
    after = layout_of(axes)
    # Other lengths would mean that a fixed dim has been merged into the length.
    if not is_direct or after is None or after.lengths != layout.lengths:
        return None
    try:
        view = input.view(shape)
    except RuntimeError:  # the strides allow no view, so this is a copy
        return from_rows(rows_of(input, layout).reshape(rows_shape(shape, after)), after)
    rows = input.deferred.rows.reshape(rows_shape(shape, after))
    return as_deferred_view(input, view, rows, axes)


@row_rule("split chunk")
def split(func: Func, input: Any, sections: Any, dim: int = 0) -> tuple[Tensor, ...] | None:
    if deferred_layout(input, [dim]) is None or not is_plain(sections):
        return None
    views, rows = func(input, sections, dim), func(input.deferred.rows, sections, dim)
    pairs = zip(views, rows, strict=True)
    return tuple(as_deferred_view(input, view, own, input.axes) for view, own in pairs)


@row_rule("__getitem__")
def slices(func: Func, input: Any, index: Any) -> Tensor | None:
    """Slices of fixed dims, as in `x[..., :half]`."""
    if deferred_layout(input) is None or not is_plain(index):
        return None
    entries = list(index) if isinstance(index, tuple) else [index]
    if entries and entries[0] is ...:
        entries[:1] = [slice(None)] * (input.dim() - len(entries) + 1)
    for entry, axis in zip(entries, input.axes, strict=False):
        if type(entry) is not slice or (axis and not _takes_all(entry)):
            return None
    if len(entries) > input.dim():
        return None
    return as_deferred_view(input, input[index], input.deferred.rows[index], input.axes)


def _takes_all(entry: slice) -> bool:
    starts_at_zero = entry.start is None or (type(entry.start) is int and entry.start == 0)
    return starts_at_zero and entry.stop is None and entry.step is None

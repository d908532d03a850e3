"""Write a handler of your own. It sees the batch in dim 0, and each ragged dim in order.

The rules in `ops/` use the general tools, which allow the batch anywhere.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from . import table
from .axes import Axis, axis_of, is_ragged, size_of
from .extent import BatchSize, Extent, find, substitute
from .samples import call_each, join, sample_count, with_leading_batch
from .table import Func, Handler, named, rule
from .tensor import Ragged, axes_of, filled, in_order, with_axes

__all__ = ["Ragged", "each_alone", "extents_of", "filled", "handles", "track"]

Extents = dict[int, Extent]  # by dim, counted from the front


def handles(*functions: str | Func) -> Callable[[Handler], Handler]:
    """Teach `masked` an operation, by decorating a handler for it.

    The handler is called as `handler(func, *args, **kwargs)` where the batch is dim 0, and inside
    it every tensor acts as the plain padded one. It calls `func`, and gives the result its real
    sizes with `track`. Arguments that its signature lacks are refused.

    The padding may hold any finite values. So a handler that reads neighbours calls `filled` on
    its input, and one that could leave large values, inf or NaN there calls it on its result.

    Args:
        functions: Torch functions, or their names separated by spaces. A name such as "sinc"
            stands for both `torch.sinc` and `Tensor.sinc`.

    Returns:
        A decorator, which enters the handler and returns it unchanged.
    """

    def register(handler: Handler) -> Handler:
        for function in named(*functions):
            rule(function, several=True)(_batch_first(handler, table.HANDLERS.get(function)))
        return handler

    return register


def _batch_first(handler: Func, earlier: Func | None) -> Func:
    """A rule that calls `handler` where the batch is in dim 0, and the `earlier` one elsewhere."""

    def adapted(func: Func, *args: Any, **kwargs: Any) -> Any:
        tensors = find((args, kwargs), Ragged)
        is_pooled = not (any(map(extents_of, tensors)) or find((args, kwargs), Extent))
        if is_pooled or not all(x.axes and x.axes[0] == _batch(len(x)) for x in tensors):
            return table.call(earlier, func, args, kwargs)
        args, kwargs = substitute((args, kwargs), Ragged, lambda x: in_order(x, range(1, x.dim())))
        return table.call(handler, func, args, kwargs)

    return adapted


def _batch(count: int) -> Axis:
    return axis_of(BatchSize(count))


def extents_of(x: Any) -> Extents:
    """Return the real sizes of `x`, a tensor that a handler was given.

    The result is a dict from each dim whose size differs by sample to an `Extent`, which holds one
    size for each sample. It is empty for anything that has no such dim.
    """
    axes = axes_of(x) if isinstance(x, Tensor) else ()
    return {dim: size_of(axis) for dim, axis in enumerate(axes) if is_ragged(axis)}


def track(result: Any, extents: Extents) -> Any:
    """Tell `masked` the real sizes of what a handler has computed.

    Args:
        result: A tensor with the batch in dim 0, or a tuple or list of those.
        extents: Its real sizes by dim, in the form that `extents_of` gives.

    Returns:
        The result, for the handler to return.
    """
    if not isinstance(result, Tensor):
        return type(result)([track(part, extents) for part in result])
    if not extents and result.dim() == 0:
        return result
    rest = [axis_of(extents.get(dim)) for dim in range(1, result.dim())]
    return with_axes(result, [_batch(len(result)), *rest])


def each_alone(
    func: Func,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    dims: Iterable[int],
    batched: Sequence[Tensor] = (),
) -> Any:
    """Call a function on each sample alone, and pad the results. This is slow, but always exact.

    Args:
        func: The torch function, which must keep the batch in dim 0.
        args: Its arguments by position, as the handler got them.
        kwargs: Its arguments by name.
        dims: The dims of the result whose size follows the sample's.
        batched: Those plain tensors among the arguments that have a row for each sample.

    Returns:
        The padded result with its real sizes, for the handler to return.
    """
    tracked = find((args, kwargs), (Ragged, Extent))
    count = sample_count(tracked) if tracked else len(batched[0])
    dims = list(dims)
    rows = {id(x): with_leading_batch(x, count) for x in batched}
    args, kwargs = substitute((args, kwargs), Tensor, lambda x: rows.get(id(x), x))

    def joined(results: Sequence[Any]) -> Any:
        first = results[0]
        if not isinstance(first, Tensor):
            return type(first)([joined(parts) for parts in zip(*results, strict=True)])
        ragged = {dim % first.dim() for dim in dims}
        rest = [axis_of(Extent([1])) if dim in ragged else () for dim in range(1, first.dim())]
        return join(results, [_batch(count), *rest])

    return joined(call_each(func, args, kwargs))

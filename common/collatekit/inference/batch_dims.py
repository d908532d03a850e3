"""Take the batch dim out of what each sample gives as a batch of one.

That is the dim which has size 1 for every sample, and size 2 for a sample that runs twice.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.nested import Path, children, mapped
from .._core.records import rebuild
from ..containers import Packed
from .calling import Runner
from .inputs import Batch

Field = tuple[Path, int]  # with its number of dims, which squeeze() makes differ between samples
Shapes = dict[Field, tuple[int, ...]]


def without_batch_dims(
    outputs: Mapping[int, Any], runner: Runner, collated: Callable[[list[int]], Batch]
) -> dict[int, Any]:
    """`outputs` are by index, and the first ones are run again. `collated` batches some indices."""
    dims: dict[Field, int | None] = {}
    of_items = set()
    for index, output in outputs.items():
        if any(1 in shape and field not in dims for field, shape in _shapes(output, dims)):
            dims = _batch_dims(output, runner, collated, index) | dims
        for field, shape in _shapes(output, dims):
            if (dim := dims.get(field)) is not None and shape[dim] != 1:
                of_items.add(field)  # as of a Packed, in which the first sample had one item
    dims |= dict.fromkeys(of_items)
    return {index: _without(output, dims) for index, output in outputs.items()}


def _batch_dims(
    output: Any, runner: Runner, collated: Callable[[list[int]], Batch], index: int
) -> dict[Field, int | None]:
    def shapes_for(batch: Callable[[], Batch | None]) -> Shapes | None:
        try:
            inputs = batch()
            return None if inputs is None else dict(_shapes(runner.unpadded(inputs)[0], {}))
        except Exception:
            return None

    twice = shapes_for(lambda: collated([index, index]))
    longer = shapes_for(lambda: _with_items_doubled(collated([index]))) or {}
    dims: dict[Field, int | None] = {}
    for field, shape in _shapes(output, dims):
        ones = [dim for dim, size in enumerate(shape) if size == 1]
        if not ones:
            continue
        if twice is not None:  # else the model takes one sample only, and its first 1 must do
            ones = [dim for dim in ones if twice.get(field, shape)[dim] == 2]
        ones = [dim for dim in ones if longer.get(field, shape)[dim] == 1]
        dims[field] = ones[0] if ones else None
    return dims


def _with_items_doubled(batch: Batch) -> Batch | None:
    """One sample with two items for its one, to tell a dim of items from the batch dim."""
    doubled = []

    def double(field: Any) -> Any:
        if not (isinstance(field, Packed) and field.lengths.tolist() == [1]):
            return field
        doubled.append(field)
        values = mapped(field.values, lambda x: _twice(x, field.dim))
        return Packed(values, 2 * field.offsets, field.dim)

    fields = mapped(batch.fields, double)
    return batch.with_fields(fields) if doubled else None


def _twice(items: Any, dim: int) -> Any:
    if isinstance(items, Tensor):
        return torch.cat([items, items], dim)
    return type(items)(
        *(torch.cat([x, x]) for x in (items.data, items.sizes)), items.dims, items.side
    )


def _shapes(
    output: Any, dims: Mapping[Field, int | None], path: Path = ()
) -> Iterator[tuple[Field, tuple[int, ...]]]:
    """Each tensor's shape and each list's length. A sample's own entry in a list is left closed."""
    if isinstance(output, Tensor | np.ndarray):
        yield (path, output.ndim), tuple(output.shape)
        return
    if isinstance(output, list) or type(output) is tuple:
        yield (path, 1), (len(output),)
        if dims.get((path, 1)) is not None:
            return
    for key, part in (children(output) or {}).items():
        yield from _shapes(part, dims, (*path, key))


def _without(output: Any, dims: Mapping[Field, int | None], path: Path = ()) -> Any:
    if isinstance(output, Tensor | np.ndarray):
        dim = dims.get((path, output.ndim))
        return output if dim is None else output[(slice(None),) * dim + (0,)]
    if isinstance(output, list | tuple) and dims.get((path, 1)) is not None:
        return output[0]
    parts = children(output)
    if parts is None:
        return output
    return rebuild(output, {key: _without(x, dims, (*path, key)) for key, x in parts.items()})

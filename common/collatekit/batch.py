"""Work on a whole batch: take it apart, or move it."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from ._core.devices import allows_non_blocking
from ._core.errors import CollateError
from ._core.nested import children, map_method
from ._core.records import Container, Kept, fields_of, rebuild

Device = torch.device | str | int


def uncollate(batch: Any) -> list[Any]:
    """Take a batch apart again. This is the inverse of `Collate`.

    Args:
        batch: A tensor, an array, a `Padded`, a `Packed`, a `PackedSequence` or a list of
            samples, or a dict, tuple or dataclass of those, nested in any way.

    Returns:
        A list of samples in the batch's structure, with the padding gone.

    >>> from collatekit import Collate, Pad
    >>> uncollate(Collate({"ids": Pad()})([{"ids": [1, 2], "tag": "a"}, {"ids": [3], "tag": "b"}]))
    [{'ids': tensor([1, 2]), 'tag': 'a'}, {'ids': tensor([3]), 'tag': 'b'}]
    """
    if batch is None:  # what skip_none gives when nothing is left
        return []
    samples = _split(batch)
    if samples is None:
        raise CollateError(
            "uncollate found no field that says how many samples there are.\n"
            "Fix: pass a batch that holds at least one tensor, Padded, Packed or list."
        )
    return samples


def _split(batch: Any) -> list[Any] | None:
    """The samples, or None for a record with no fields, which fits any number of samples."""
    if isinstance(batch, Container):
        return batch.unbind()
    if isinstance(batch, PackedSequence):
        return unpack_sequence(batch)
    if isinstance(batch, Kept) or (isinstance(batch, Tensor | np.ndarray) and batch.ndim):
        return list(batch)
    if isinstance(batch, list):
        try:
            return _split_record(batch)
        except CollateError:  # not fields, so one entry per sample
            return list(batch)
    if children(batch) is not None:
        return _split_record(batch)
    raise CollateError(
        f"uncollate can't split a {type(batch).__name__} with no batch dim into samples.\n"
        "Fix: take that field out of the batch first."
    )


def _split_record(batch: Any) -> list[Any] | None:
    fields = fields_of(batch)
    columns = {key: _split(value) for key, value in fields.items()}
    counts = {key: len(column) for key, column in columns.items() if column is not None}
    if len(set(counts.values())) > 1:
        raise CollateError(
            f"uncollate found fields with different numbers of samples: {counts}.\n"
            "Fix: take the fields that aren't one entry per sample out of the batch first."
        )
    if not counts:
        return None
    return [
        rebuild(batch, {k: fields[k] if col is None else col[i] for k, col in columns.items()})
        for i in range(max(counts.values()))
    ]


def to_device(batch: Any, device: Device, non_blocking: bool = False) -> Any:
    """Move a whole batch to a device.

    Args:
        batch: Tensors, and anything else with a `to` method, in dicts, lists, tuples or
            dataclasses. Other values, such as text, are passed on.
        device: Where they go. The `sizes` of a `Padded` and the `batch_sizes` of a
            `PackedSequence` stay on the CPU.
        non_blocking: Whether to copy without waiting. This takes effect on CUDA only, since
            elsewhere such a copy can give wrong values.

    Returns:
        A batch of the same structure.

    >>> to_device({"x": torch.ones(2), "name": ["a", "b"]}, "meta")
    {'x': tensor(..., device='meta', size=(2,)), 'name': ['a', 'b']}
    """
    options = {"non_blocking": True} if non_blocking and allows_non_blocking(device) else {}
    return map_method(batch, "to", device, **options)

"""The model's own `pack_padded_sequence` and `pad_packed_sequence`.

Packed values have no padding, so they stay a plain tensor. What the engine knows travels with
`batch_sizes`, which torch hands on untouched from the packing to the RNN and to the unpacking. Its
one dim is as long as each sample's own length, and it has the batch's axis as `packed_rows`.
"""

from typing import Any

from torch import Tensor

from ..axes import Axis, axis_of, has_batch, is_padded, samples_in_rows, width_of
from ..extent import Extent
from ..forward_pass import current_pass
from ..symbolic_sizes import Untraceable, is_tracing
from ..table import Func, UnsupportedOperation, rule
from ..tensor import axes_of, in_order, shape_of, with_axes, with_safe_padding
from ..torch_private import pack_padded, pad_packed
from ..totals import Mixed
from ..views import storage_of


@rule(pack_padded, several=True)
def pack(func: Func, input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    if is_tracing():
        raise Untraceable("packs its sequences")
    row_dim, time_dim = (0, 1) if batch_first else (1, 0)
    x = in_order(input, [time_dim])
    rows = axes_of(x)[row_dim]
    if len(rows) != 1 or not has_batch(rows):
        raise UnsupportedOperation("needs one sequence for each sample")
    if any(axes_of(x)[2:]):
        raise UnsupportedOperation("needs one size in every dim after the batch and the time")

    data, batch_sizes = func(x, lengths, batch_first)
    by_sample = dict(zip(samples_in_rows(rows), lengths.tolist(), strict=True))
    own_lengths = Extent(by_sample[sample] for sample in sorted(by_sample))
    _require_within(own_lengths, shape_of(x)[time_dim])
    batch_sizes = with_axes(batch_sizes, [axis_of(own_lengths)])
    batch_sizes.packed_rows = rows
    return as_packed_values(data), batch_sizes


def _require_within(lengths: Extent, size: Any) -> None:
    too_long = (lengths > size).values
    if any(too_long):
        raise UnsupportedOperation(
            f"is given the lengths {lengths!r} for the sizes {size!r}, so it would read past the "
            f"end of sample {too_long.index(True)}"
        )


@rule(pad_packed, several=True)
def unpack(
    func: Func,
    data: Tensor,
    batch_sizes: Tensor,
    batch_first: bool,
    padding_value: float,
    total_length: Any,
) -> tuple[Tensor, Tensor]:
    """Unless the model gives a `total_length`, torch passes the length of `batch_sizes`."""
    rows, time = packed_rows(data, batch_sizes), axis_of(total_length)
    padded, lengths = func(data, batch_sizes, batch_first, padding_value, width_of(total_length))
    leading = [rows, time] if batch_first else [time, rows]
    padded = with_axes(padded, [*leading, *axes_of(data)[1:]])
    if padding_value != 0 and is_padded(time):  # it may be -inf, ahead of a maximum
        padded = with_safe_padding(padded, 0)
    return padded, with_axes(lengths, [rows])


def as_packed_values(data: Tensor) -> Tensor:
    """They list the positions of all samples, so totals.py follows what is done with the rows."""
    current_pass().mixed[storage_of(data)] = Mixed.PACKED
    return data


def packed_rows(data: Tensor, batch_sizes: Tensor) -> Axis:
    """The axis of the batch that was packed."""
    kind = current_pass().mixed.get(storage_of(data), Mixed.NO)
    if kind is Mixed.SELECTED:
        raise UnsupportedOperation("is given packed values after a step that may mix their rows")
    if kind > Mixed.SELECTED:
        raise UnsupportedOperation("is given a reduction of packed values, which mixes the samples")
    rows = getattr(batch_sizes, "packed_rows", None)
    if rows is None:
        raise UnsupportedOperation("is given a PackedSequence that was put together by hand")
    return rows

"""Recurrent layers run on a packed sequence, so each sample stops, and turns round, at its end."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ..._core.devices import send
from ..axes import is_padded, real_mask
from ..broadcasting import line_up
from ..extent import substitute
from ..symbolic_sizes import Untraceable, is_tracing
from ..table import Func, rule
from ..tensor import in_order, require_fixed_dims, with_axes
from .packing import as_packed_values, packed_rows
from .reductions import require_not_empty


@rule(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, several=True)
def recurrent(func: Func, input: Tensor, state: Any, *rest: Any) -> tuple[Tensor, ...]:
    if isinstance(state, Tensor) and not state.is_floating_point():  # it is `batch_sizes`
        rows = packed_rows(input, state)
        output, *last = func(input, state, *rest)
        return as_packed_values(output), *with_axes(last, [(), rows, ()])
    *settings, batch_first = rest
    if is_tracing():  # which torch.compile does nothing for either
        raise Untraceable("is recurrent")
    require_fixed_dims(input, -1)
    time = 1 if batch_first else 0
    states = [state] if isinstance(state, Tensor) else state  # each [layers, rows, H]
    labels = [("rows", "time", "in") if batch_first else ("time", "rows", "in")]
    labels += [("layers", "rows", f"state {index}") for index in range(len(states))]
    [x, *states], found = line_up([in_order(input, [time]), *states], labels)
    state = states[0] if len(states) == 1 else states
    axes = [found[labels[0][0]], found[labels[0][1]], ()]
    if is_padded(found["time"]):
        require_not_empty(x, [time])
        lengths = real_mask(axes, [time]).sum(time).flatten()
        output, *last = _run_packed(func, x, state, lengths, settings, batch_first)
    else:
        output, *last = func(x, state, *rest)
    return with_axes(output, axes), *with_axes(last, [(), found["rows"], ()])


def _run_packed(
    func: Func, x: Tensor, state: Any, lengths: Tensor, settings: list[Any], batch_first: bool
) -> list[Tensor]:
    """The output and the last states, where each row ends at its own length."""
    row_dim, time_dim = (0, 1) if batch_first else (1, 0)
    # Sorted here, since torch's own sorting would read the order back from the device.
    lengths, order = lengths.sort(descending=True)
    order, back = send(torch.stack([order, order.argsort()]), x.device)
    packed = pack_padded_sequence(x.index_select(row_dim, order), lengths, batch_first)
    state = substitute(state, Tensor, lambda part: part.index_select(1, order))
    data, *last = func(packed.data, packed.batch_sizes, state, *settings)
    packed = PackedSequence(data, packed.batch_sizes)
    output, _ = pad_packed_sequence(packed, batch_first, total_length=x.shape[time_dim])
    return [output.index_select(row_dim, back), *(part.index_select(1, back) for part in last)]

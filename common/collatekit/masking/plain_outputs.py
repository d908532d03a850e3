"""With `masks=`, each output has the layout and the shape that the model itself would give it.

The engine gives a batch-first `Padded` that is as wide as its longest sample. So the dims of an
output are taken apart before it leaves the model, and put together again at the caller's widths:

    in the model    [T * B, V]
    taken apart     [T, B, V]     batch_dim = 1, parts = (2, 1)
    as a Padded     [B, T, V]
    for the caller  [width * B, V]
"""

import math
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.devices import send
from .._core.nested import leaves, mapped
from ..containers import Padded
from .axes import Part, batch_dim, has_batch, is_ragged
from .dispatch import untracked
from .forward_pass import current_pass
from .running import Runner
from .table import Call, UnsupportedOperation
from .tensor import Ragged, with_axes
from .trials import copied_arguments, trial_run
from .views import check_fresh


class Layout(NamedTuple):
    batch_dim: int  # once the dims are taken apart
    parts: tuple[int, ...]  # for each of the model's dims, how many it was taken apart into


def taken_apart(output: Any) -> tuple[Any, list[Layout | None]]:
    """The output with no merged dims, and a layout for each of its leaves. It is still tracked."""
    layouts: list[Layout | None] = []

    def leaf(x: Any) -> Any:
        axes = list(x.axes) if type(x) is Ragged else []
        if is_ragged(*axes) and not has_batch(*axes) and current_pass().batch_size == 1:
            axes[0] = (Part(1, is_batch=True), *(axes[0] or [Part(len(x))]))  # a reshape lost it
        if not (has_batch(*axes) and is_ragged(*axes)):
            layouts.append(None)
            return x
        check_fresh(x)
        groups = [axis or (Part(width),) for axis, width in zip(axes, x.shape, strict=True)]
        parts = [part for group in groups for part in group]
        apart = [(part,) if part.is_batch or part.sizes else () for part in parts]
        layouts.append(Layout(batch_dim(apart) or 0, tuple(map(len, groups))))
        return with_axes(x.reshape([part.width for part in parts]), apart)

    with untracked():
        return mapped(output, leaf), layouts


def as_plain_tensors(result: Any, runner: Runner, call: Call) -> Any:
    """`result` is what `runner` gave for `call`: an output, taken apart, and its layouts."""
    output, layouts = result
    inputs = [x for x in leaves(call) if type(x) is Padded]
    values = leaves(output)
    at_full_width = values
    if _needs_a_trial(inputs, values):
        at_full_width = _outputs_at_full_width(runner, call, len(values)) or values

    plain = []
    for x, layout, full in zip(values, layouts, at_full_width, strict=True):
        if type(x) is Padded:
            x = _put_together(_widened(x, inputs, full if type(full) is Padded else x), layout)
        plain.append(x)
    in_order = iter(plain)
    return mapped(output, lambda _: next(in_order))


def _input_dims_like(sizes: Tensor, inputs: list[Padded]) -> list[tuple[int, str]]:
    """The width and the side of each padded dim of the inputs that has these sizes."""
    return [
        (width, batch.side)
        for batch in inputs
        for own, width in zip(batch.sizes.T, batch._extent()[1:], strict=True)
        if torch.equal(own, sizes)
    ]


def _needs_a_trial(inputs: list[Padded], outputs: list[Any]) -> bool:
    """Whether some output's width follows neither from an input's nor from its longest sample."""
    all_sizes = torch.cat([batch.sizes for batch in inputs], 1).tolist()
    if [width for batch in inputs for width in batch._extent()[1:]] in all_sizes:
        return False  # a sample fills the batch's shape, so it fills the outputs too
    columns = [sizes for x in outputs if type(x) is Padded for sizes in x.sizes.T]
    return any(len({w for w, _ in _input_dims_like(sizes, inputs)}) != 1 for sizes in columns)


def _outputs_at_full_width(runner: Runner, call: Call, count: int) -> list[Any] | None:
    """The outputs for two rows: one whose padding counts as real, and one that is short."""
    first = next(x for x in leaves(call) if type(x) is Padded)
    rows = [0, int(first.sizes.sum(1).argmin())]

    def two_rows(x: Any) -> Any:
        if type(x) is Padded:
            sizes = [x._extent()[1:], x.sizes.amin(0).tolist()]
            return Padded(x.data[rows], torch.tensor(sizes, device="cpu"), x.dims)
        return x[rows] if isinstance(x, Tensor) and x.shape[:1] == (len(first),) else x

    with trial_run(runner.model, call), suppress(Exception):  # the model may reject this width
        outputs = leaves(runner.run(copied_arguments(mapped(call, two_rows)))[0])
        return outputs if len(outputs) == count else None
    return None


def _widened(output: Padded, inputs: list[Padded], full: Padded) -> Tensor:
    """The data, with each padded dim as wide as the caller has it, and padded on that side."""
    data = output.data
    if full.data.dim() > data.dim():  # with equal sizes, the engine has merged two dims for good
        raise UnsupportedOperation(
            "an output has a padded dim merged into another, and all samples of this batch are "
            "shorter than that dim, so its layout can't be restored.\n"
            "Fix: pad only as far as the longest sample, or flatten the output outside the model."
        )
    if full.data.dim() < data.dim():
        full = output
    for dim, sizes in zip(output._axes, output.sizes.T, strict=True):
        alike = _input_dims_like(sizes, inputs)
        width = max(data.shape[dim], full.data.shape[dim])
        if len({own for own, _ in alike}) == 1:
            width = alike[0][0]
        sides = [side for own, side in alike if own == width] or [inputs[0].side]
        if width > data.shape[dim]:
            data = F.pad(data, (0, 0) * (data.dim() - dim - 1) + (0, width - data.shape[dim]))
        if sides[0] == "left":
            data = _rolled_to_the_end(data, dim, sizes)
    return data


def _rolled_to_the_end(data: Tensor, dim: int, sizes: Tensor) -> Tensor:
    width = data.shape[dim]
    sources = (torch.arange(width, device="cpu") + sizes[:, None]) % width  # [B, width]
    shape = [n if d in (0, dim) else 1 for d, n in enumerate(data.shape)]
    return data.take_along_dim(send(sources, data.device).view(shape), dim)


def _put_together(data: Tensor, layout: Layout | None) -> Tensor:
    if layout is not None:
        data = data.movedim(0, layout.batch_dim)
        bounds = pairwise([0, *accumulate(layout.parts)])
        data = data.reshape([math.prod(data.shape[start:stop]) for start, stop in bounds])
    return data.contiguous()  # since scripts call .view() on it

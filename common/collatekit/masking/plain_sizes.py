"""Make a `Padded` from a mask, lengths or a pad value, where no one has said which dim it is."""

import torch
from torch import Tensor

from .._core.errors import CollateError
from .._core.ignoring import IGNORE
from .._core.reading_masks import dims_that_fit
from ..containers import Padded


def by_mask(data: Tensor, mask: Tensor) -> Padded:
    fits = dims_that_fit(data, mask.shape)
    if len(fits) < 2:
        batch = Padded.from_mask(data, mask)
    else:
        batch = _the_padded_one([Padded.from_mask(data, mask, dims=dims) for dims in fits])
    if _seems_inverted(batch):
        raise CollateError(
            "the positions that the mask calls real all hold one value, and the others don't.\n"
            "Fix: pass a mask that is 1 or True on the real positions, and not on the padding."
        )
    return batch


def _seems_inverted(batch: Padded) -> bool:
    """With a full row, an inverted mask shows as an empty sample. Otherwise values must tell."""
    if len(batch.dims) > 1 or _is_tight(batch) or _repeats_its_padding(batch):
        return False
    other_side = "left" if batch.side == "right" else "right"
    inverted = Padded(batch.data, batch._extent()[1] - batch.sizes, batch.dims, other_side)
    return len(_padding_of(inverted)) > len(batch) and _repeats_its_padding(inverted)


def by_lengths(data: Tensor, lengths: Tensor) -> Padded:
    lengths = lengths.cpu()
    dims = [dim for dim in range(1, data.dim()) if (lengths <= data.shape[dim]).all()] or [1]
    on_the_right = [Padded.from_lengths(data, lengths, dim=dim) for dim in dims]
    if not any(map(_repeats_its_padding, on_the_right)):
        for dim in dims:
            if _repeats_its_padding(Padded.from_lengths(data, lengths, dim=dim, side="left")):
                raise CollateError(
                    "its padding seems to be on the left, and lengths can't show a side.\n"
                    "Fix: pass a mask, and name that."
                )
    return _the_padded_one(on_the_right)


def by_pad_value(data: Tensor, value: float, inputs: list[Padded]) -> Padded:
    """The padding is the run of `value` at one end of each row. Elsewhere that value is real.

    `inputs` are the call's other batches, whose side helps to tell this one's.
    """
    if data.dim() != 2:
        raise CollateError(
            f"a pad value can't show which dim of {list(data.shape)} is padded.\n"
            "Fix: pass its mask or its lengths, and name those."
        )
    is_other = ~_equals(data, value).cpu()
    is_left = _is_padded_on_the_left(is_other, inputs)
    inwards = is_other if is_left else is_other.flip(1)  # from the padded end
    lengths = (inwards.cumsum(1) > 0).sum(1)
    if value == IGNORE:  # an empty target, such as the transcript of silence, is ignored as it is
        lengths = lengths.clamp(min=1)
    return Padded.from_lengths(data, lengths, side="left" if is_left else "right")


def _is_padded_on_the_left(is_other: Tensor, inputs: list[Padded]) -> bool:
    """At the start of a row, the pad value may also be a start token, or an ignored prompt."""
    if is_other[:, 0].all() or not is_other[:, -1].all():
        return False
    on_the_right = [batch for batch in inputs if batch.side == "right"]
    if any(batch._extent() == list(is_other.shape) for batch in on_the_right):
        return False
    leading = (is_other.cumsum(1) == 0).sum(1)  # [B]
    if len(leading.unique()) > 1:
        return True
    if not inputs:
        raise CollateError(
            "every row starts with the pad value, which could be padding or a start token.\n"
            "Fix: pass a mask, and name that."
        )
    return not on_the_right


def has_padding(batch: Padded) -> bool:
    return bool((batch.sizes != torch.tensor(batch._extent()[1:], device="cpu")).any())


def _the_padded_one(readings: list[Padded]) -> Padded:
    """Sizes alone can't tell time from features that are as many or more. The values can."""
    for is_likely in (_repeats_its_padding, _is_tight, _is_padded_with_one_value):
        if len(readings) > 1:
            readings = list(filter(is_likely, readings)) or readings
    if len(readings) > 1 and any(map(has_padding, readings)):
        dims = " or ".join(str(batch._axes) for batch in readings)
        raise CollateError(
            f"the padded dims of {list(readings[0].data.shape)} could be {dims}, and the values "
            "don't show which.\n"
            "Fix: pad with one value. Or pass a Padded that names the dim, from "
            "Padded.from_lengths or Padded.from_mask."
        )
    return readings[0]


def _is_tight(batch: Padded) -> bool:
    """A collate function pads to the longest sample, unless it is told otherwise."""
    return batch.sizes.amax(0).tolist() == batch._extent()[1:]


def _repeats_its_padding(batch: Padded) -> bool:
    """Whether all padded positions hold the same features, such as a pad token's embedding."""
    padding = _padding_of(batch)
    return bool(_equals(padding, padding[:1]).all())


def _is_padded_with_one_value(batch: Padded) -> bool:
    padding = _padding_of(batch).flatten()
    return bool(_equals(padding, padding[:1]).all())


def _padding_of(batch: Padded) -> Tensor:
    """[padded positions, *the other dims]"""
    after_the_batch = tuple(range(1, len(batch.dims) + 1))
    return batch.data.detach().movedim(tuple(batch._axes), after_the_batch)[~batch.mask]


def _equals(x: Tensor, value: Tensor | float) -> Tensor:
    """NaN, which may be the pad value, equals itself here."""
    return (x == value) | (x.isnan() & (value != value))

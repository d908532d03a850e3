"""Work out `masks=` from a model's arguments: for each sample alone, and for their batch.

            short alone    long alone    together
ids         [1, 2]         [1, 4]        5 6 0 0      It is padded, from 2 and 4.
                                         7 8 9 3
lengths     [1]            [1]           2 4          It gives those sizes: {"ids": "lengths"}
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from .._core.errors import CollateError
from .._core.ignoring import IGNORE
from .._core.reading_masks import dims_that_fit, without_broadcast_dims
from ..containers import Padded

Masks = dict[str, str | float | None]
Arguments = dict[str, Tensor]


class NotTried(Exception):
    """Its message ends the sentence "masked wasn't tried, since ..."."""


class NoSizes(NotTried):
    """A `Padded` would know what the arguments don't say."""


@dataclass
class _PaddedArgument:
    data: Tensor  # of the batch
    alone: list[Tensor]
    dims: tuple[int, ...]  # in which the samples differ

    @property
    def sizes(self) -> set[tuple[int, ...]]:
        return {tuple(x.shape[dim] for dim in self.dims) for x in self.alone}

    def has_the_sizes_of(self, batch: Padded) -> bool:
        return set(map(tuple, batch.sizes.tolist())) == self.sizes


def find_masks(
    alone: list[Arguments], together: Arguments, samples: int, fields: list[list[Tensor]]
) -> Masks:
    """An entry for each padded argument.

    Args:
        alone: The arguments for each sample without padding.
        together: Those for the batch.
        samples: How many the batch has.
        fields: Further samples without padding: for each field of a batch, a row from each.
    """
    padded = _padded_arguments(alone, together, samples)
    if not padded:
        raise NotTried("the model gets no padded tensor as an argument")

    masks: Masks = {}
    # A mask has the fewest dims, and needs no entry once its data has named it.
    for name in sorted(padded, key=lambda name: _looks_like_a_mask(together[name])):
        if name not in masks.values() and (source := _sizes_among(together, name, padded[name])):
            masks[name] = source
    doubts: dict[str, float] = {}
    for name in sorted(padded, key=lambda name: _looks_like_a_mask(together[name])):
        if name in masks or name in masks.values():
            continue
        if other := _named_like(padded[name], padded, masks):
            masks[name] = other
        elif (value := _pad_value(padded[name])) is not None:
            if value == IGNORE or not _is_real(value, padded[name], fields):
                masks[name] = value
            else:
                doubts[name] = value
    for name in padded:
        if name not in masks and name not in masks.values():
            # An argument that comes later may have got an entry since.
            masks[name] = _named_like(padded[name], padded, masks)
            if masks[name] is None:
                raise _no_sizes(name, doubts.get(name))

    for name, x in together.items():  # masked would take these for padded, by their shape
        if name not in padded and any(_has_the_shape_of(x, each) for each in padded.values()):
            masks[name] = None
    return {name: masks[name] for name in together if name in masks}


def _padded_arguments(
    alone: list[Arguments], together: Arguments, samples: int
) -> dict[str, _PaddedArgument]:
    padded = {}
    for name, data in together.items():
        own = [arguments[name] for arguments in alone if name in arguments]
        if len(own) < len(alone) or any(x.dim() != data.dim() for x in own):
            continue
        dims = tuple(dim for dim in range(data.dim()) if len({x.shape[dim] for x in own}) > 1)
        if dims and (0 in dims or len(data) != samples):
            raise NotTried(f'it needs the batch in dim 0, and "{name}" is {list(data.shape)}')
        if dims:
            padded[name] = _PaddedArgument(data, own, dims)
    return padded


def _looks_like_a_mask(x: Tensor) -> bool:
    return bool(((x == 0) | (x == 1)).all())


def _sizes_among(together: Arguments, name: str, argument: _PaddedArgument) -> str | None:
    """The name of a mask or of lengths that give the sizes which its samples have alone."""
    for other, x in together.items():
        with suppress(CollateError):
            if other != name and any(map(argument.has_the_sizes_of, _readings(argument, x))):
                return other
    return None


def _readings(argument: _PaddedArgument, sizes: Tensor) -> Iterator[Padded]:
    """The argument as a batch, with `sizes` taken for its mask or its lengths."""
    data, dims = argument.data, argument.dims
    if sizes.dim() == 1 and len(dims) == 1:
        yield Padded.from_lengths(data, sizes, dim=dims[0])
    sizes = without_broadcast_dims(data, sizes)
    for fit in dims_that_fit(data, sizes.shape):
        if set(dims) <= set(fit):  # two images may have one height
            batch = Padded.from_mask(data, sizes, dims=fit)
            columns = [fit.index(dim) for dim in dims]
            yield Padded(data, batch.sizes[:, columns], tuple(dim - 1 for dim in dims))


def _named_like(
    argument: _PaddedArgument, padded: dict[str, _PaddedArgument], masks: Masks
) -> str | None:
    """Another argument with the same sizes, whose entry says what they are."""
    named = [name for name, source in masks.items() if source is not None]
    return next((name for name in named if padded[name].sizes == argument.sizes), None)


def _pad_value(argument: _PaddedArgument) -> float | None:
    """The value whose run, at one end of each row, leaves the sizes that the samples have alone."""
    if argument.data.dim() != 2 or argument.data.dtype == torch.bool or argument.data.is_complex():
        return None
    for data in (argument.data, argument.data.flip(1)):
        # A line with inf in it couldn't be pasted.
        for value in filter(math.isfinite, data[:, -1].unique().tolist()):
            lengths = ((data != value).flip(1).cumsum(1) > 0).sum(1)  # [B]
            if argument.has_the_sizes_of(Padded.from_lengths(data, lengths)):
                return value
    return None


def _is_real(value: float, argument: _PaddedArgument, fields: list[list[Tensor]]) -> bool:
    """Whether some sample holds it. Then another may end in it, and would lose that end."""
    rows = list(argument.alone)
    own = argument.alone[-1].double()
    for field in fields:
        if any(torch.isin(own, row.double()).all() for row in field):  # it comes from this field
            rows += field
    return any((row == value).any() for row in rows)


def _has_the_shape_of(x: Tensor, argument: _PaddedArgument) -> bool:
    return bool(dims_that_fit(x, [argument.data.shape[dim] for dim in (0, *argument.dims)]))


def _no_sizes(name: str, real_pad_value: float | None) -> NoSizes:
    reason = f'no argument tells the size that each sample of "{name}" has alone'
    if real_pad_value is not None:
        reason = f'"{name}" is padded with {real_pad_value}, which is a real value too'
    return NoSizes(
        f"{reason}. It needs the lengths, or a mask with only the batch dim and the padded dims "
        "that is True on real positions"
    )

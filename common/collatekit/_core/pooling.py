"""Reduce each sample over its own positions. Written once, for both containers."""

from typing import Any, TypeVar

import torch
from torch import Tensor

Self = TypeVar("Self", bound="Pooling")

_BLOCK = 64  # items that are added one after another


class Pooling:
    """Results are [B, *other dims], and an empty sample's is 0. A container supplies the rest."""

    def _numbers(self, what: str) -> Tensor:
        """The container's tensor. `what` is the method that asks, for errors."""
        raise NotImplementedError

    def _reduce(self, x: Tensor, how: str, neutral: float) -> Tensor:
        """The "sum" or "amax" [B, ...] of the real part of `x`, which is laid out as `_numbers`."""
        raise NotImplementedError

    def _softmax(self, x: Tensor, dtype: torch.dtype) -> Any:
        raise NotImplementedError

    def _counts(self) -> Tensor:
        """[B], on the data's device."""
        raise NotImplementedError

    def sum(self) -> Tensor:
        """Return each sample's sum over its real positions, as [B, *other dims].

        An empty sample gives 0. Half precision is added up in float32, and keeps its dtype.
        """
        x = self._numbers("sum()")
        return _narrowed(self._reduce(widened(x), "sum", 0), x)

    def mean(self) -> Tensor:
        """Return each sample's mean over its real positions, as [B, *other dims].

        An empty sample gives 0, and no NaN in any gradient.
        """
        x = self._numbers("mean()")
        sums = self._reduce(widened(x), "sum", 0)
        return _narrowed(sums / _per_row(self._counts(), sums).clamp(min=1), x)

    def amax(self) -> Tensor:
        """Return each sample's largest real value, as [B, *other dims]. An empty sample gives 0."""
        x = self._numbers("amax()")
        if x.numel() == 0:  # which torch's amax refuses
            return self.sum().to(x.dtype)
        largest = self._reduce(x, "amax", _lowest(x.dtype))
        return largest.masked_fill(_per_row(self._counts(), largest) == 0, 0)

    def softmax(self: Self) -> Self:
        """Return the same kind of batch, in which each sample adds up to 1. Any padding is 0."""
        x = self._numbers("softmax()")
        dtype = x.dtype if x.is_floating_point() else torch.get_default_dtype()
        return self._softmax(widened(x.to(dtype)), dtype)


def segment_sums(items: Tensor, offsets: Tensor, longest: int) -> Tensor:
    """[B, ...], the sum of items[offsets[i]:offsets[i + 1]] for each sample i.

    `index_add` adds one item after another, and a large float32 total swallows small items. So long
    runs are added up in blocks, and then the blocks' sums are, which is as exact as torch's `sum`.
    No sample has more than `longest` items.
    """

    def add_up(parts: Tensor, groups: Tensor, count: int) -> Tensor:
        return parts.new_zeros(count, *parts.shape[1:]).index_add(0, groups, parts)

    samples = offsets.shape[0] - 1
    owners = torch.repeat_interleave(offsets.diff(), output_size=items.shape[0])
    if torch.compiler.is_compiling() and items.dtype == torch.float32 and not items.is_mps:
        # One graph has to serve any number of items, and a compiler makes the cast cheap.
        return add_up(items.double(), owners, samples).float()
    while items.dtype in (torch.float32, torch.complex64) and longest > 2 * _BLOCK:
        # Adding the sample's number starts a new block wherever a sample starts.
        blocks = torch.arange(items.shape[0], device=items.device) // _BLOCK + owners
        items = add_up(items, blocks, items.shape[0] // _BLOCK + samples)
        offsets = offsets // _BLOCK + torch.arange(samples + 1, device=items.device)
        owners = torch.repeat_interleave(offsets.diff(), output_size=items.shape[0])
        longest //= _BLOCK
    return add_up(items, owners, samples)


def widened(x: Tensor) -> Tensor:
    """In a dtype that holds a long sum."""
    is_whole = not (x.is_floating_point() or x.is_complex())
    return x.to(torch.int64 if is_whole else torch.promote_types(x.dtype, torch.float32))


def _narrowed(result: Tensor, like: Tensor) -> Tensor:
    return result.to(like.dtype) if like.is_floating_point() else result


def _lowest(dtype: torch.dtype) -> float:
    if dtype == torch.bool:
        return False
    return -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def _per_row(counts: Tensor, like: Tensor) -> Tensor:
    return counts.view(-1, *[1] * (like.dim() - 1))

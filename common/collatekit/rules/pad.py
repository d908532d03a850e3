"""`Pad`: one tensor as large as the largest sample, and the real sizes."""

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .._core import assemble
from .._core.advice.calls import Call
from .._core.columns import Flat
from .._core.convert import flatten, from_flat
from .._core.dtypes import check_pad_value
from .._core.errors import Place
from .._core.fitting import Shapes, as_shapes, cheapest
from .._core.ignoring import DEFAULT_ZERO, DefaultZero, check_no_targets
from .._core.limits import check_padded_size
from .._core.shapes import align
from ..containers import Padded
from .base import (
    Rule,
    dense_tensors,
    integers,
    permuted,
    require,
    require_dtype,
    require_permutation,
    spread,
)

_DTYPE = operator.attrgetter("dtype")


@dataclass(frozen=True, repr=False)
class Pad(Rule[Padded]):
    """A rule that pads the samples to one shape, and gives a `Padded`.

    It gives a `Padded` even if the sizes happen to match. It refuses a batch of over 2 GiB that
    is also over 10 times the size of its real data.

    Args:
        value: The number in the padding. Without one it pads with 0, but refuses what looks like
            a loss's targets, in which 0 is a class. Those are integers whose only negative value
            is -100, and in a plain batch also integers with a name such as "labels".
        dims: The dims of one sample that vary: 0 for tokens, or (-2, -1) for images.
        side: Where the padding goes, "left" or "right". Without one it goes on the right, but a
            plain batch refuses that beside a left-padded field of the same lengths.
        multiple_of: The padded size is rounded up to a multiple of this. Give one number, or one
            for each of `dims`.
        size: A fixed padded size, as one number or one for each of `dims`. A larger sample is an
            error. By default it pads to the largest sample of the batch.
        permute: A new order for each sample's dims, such as (2, 0, 1) to bring the channels to
            the front. It is applied first, so `dims` count in the new order.
        dtype: The dtype of the result. By default it follows the values.
        shapes: A list of padded sizes, such as `BucketBatchSampler.shapes`. A batch is padded to
            the cheapest one that holds it. This can't be combined with `size`.

    >>> batch = Pad(value=-100)([[5, 6, 7], [8]])
    >>> batch.data.tolist(), batch.lengths.tolist()
    ([[5, 6, 7], [8, -100, -100]], [3, 1])
    """

    value: complex = DEFAULT_ZERO
    _: KW_ONLY
    dims: int | Sequence[int] = 0
    side: str | None = None
    multiple_of: int | Sequence[int] = 1
    size: int | Sequence[int] | None = None
    permute: Sequence[int] | None = None
    dtype: torch.dtype | None = None
    shapes: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        if hasattr(self.value, "item"):  # a NumPy or torch scalar
            object.__setattr__(self, "value", self.value.item())
        require(isinstance(self.value, int | float | complex), self, "value", "a number")
        require(self.side in (None, "left", "right"), self, "side", '"left" or "right"')
        require_dtype(self)
        dims = integers(self, "dims")
        require(0 < len(set(dims)) == len(dims), self, "dims", "one or more distinct dims")
        multiples = integers(self, "multiple_of", len(dims), minimum=1)
        if self.size is not None:
            sizes = integers(self, "size", len(dims), minimum=0)
            divisible = not any(map(operator.mod, sizes, multiples))
            require(divisible, self, "size", f"a multiple of {self.multiple_of}")
        if self.shapes is not None:
            require(self.size is None, self, "size", "None when shapes are given")
            object.__setattr__(self, "shapes", as_shapes(self.shapes, len(dims)))
        require_permutation(self)
        if self.dtype is not None:
            check_pad_value(self.value, self.dtype, Place())

    @cached_property
    def _dims(self) -> tuple[int, ...]:
        return spread(self.dims, 1)

    @property
    def _side(self) -> str:
        return self.side or "right"

    @property
    def _has_value(self) -> bool:
        return not isinstance(self.value, DefaultZero)

    def carry_over(self, advised: Call) -> Call:
        own = {name: getattr(self, name) for name in ("side", "multiple_of", "dtype")}
        kept = {
            k: v for k, v in own.items() if v != getattr(Pad, k) and not isinstance(v, tuple | list)
        }
        value = {"value": self.value} if self._has_value else {}
        return advised.with_pad_settings(value | kept)

    def collate(self, values: list[Any], place: Place) -> Padded:
        dims = self._dims
        if not values:
            empty = align([torch.empty(0, dtype=self.dtype)], dims, self, place)[0]
            data = empty.new_empty(0, *empty.shape)
            return self._padded(data, np.zeros((0, len(dims)), np.int64), place)

        if dims in ((0,), (-1,)) and self.permute is None:
            flat = flatten(values)
            fast = self.collate_flat(flat, place) if flat else self._collate_vectors(values, place)
            if fast is not None:
                return fast

        varying = dims if self.permute is None else ()
        tensors = dense_tensors(values, self.dtype, self, place, self._has_value, varying)
        if self.permute is not None:
            tensors = permuted(tensors, self.permute, self, place)
        tensors = align(tensors, dims, self, place)
        like, shapes = tensors[0], [tensor.shape for tensor in tensors]
        sizes = np.array([[shape[dim] for dim in dims] for shape in shapes], np.int64)
        if dims in ((0,), (-like.dim(),)) and assemble.suits_scatter(tensors):
            return self._scatter(torch.cat(tensors), sizes[:, 0], place)
        check_pad_value(self.value, like.dtype, place)
        shape = self._padded_shape(like, sizes, dims, place)
        data = assemble.pad_by_copy(tensors, shape, self.value, self._side)
        if not self._has_value:
            is_map = len(dims) == 1 or all(shape[1 + d] == 1 for d in _other_dims(like, dims))
            check_no_targets(data, len(dims), is_map, place)
        return self._padded(data, sizes, place)

    def collate_flat(self, flat: Flat, place: Place) -> Padded | None:
        if flat.lengths is None or self._dims not in ((0,), (-1,)) or self.permute is not None:
            return None
        joined = from_flat(flat, self.dtype)
        return None if joined is None else self._scatter(joined, flat.lengths, place)

    def _collate_vectors(self, values: list[Any], place: Place) -> Padded | None:
        """Short 1-D tensors of one dtype. torch.cat checks their dims and devices in one call."""
        first = values[0]
        if set(map(type, values)) != {Tensor} or first.dim() != 1 or first.is_sparse:
            return None
        if set(map(_DTYPE, values)) != {self.dtype or first.dtype}:
            return None
        lengths = list(map(Tensor.numel, values))
        if sum(lengths) > assemble.SCATTER_UP_TO * len(values):
            return None
        try:
            joined = torch.cat(values)
        except RuntimeError:
            return None  # the plain way finds the words for it
        if joined.dim() != 1:
            return None
        return self._scatter(joined, np.fromiter(lengths, np.int64, len(lengths)), place)

    def _scatter(self, joined: Tensor, lengths: np.ndarray, place: Place) -> Padded:
        dims, sizes = self._dims, lengths.reshape(-1, 1)
        check_pad_value(self.value, joined.dtype, place)
        if not self._has_value:
            check_no_targets(joined, 1, True, place)
        shape = self._padded_shape(joined, sizes, dims, place)
        data = assemble.pad_by_scatter(joined, lengths, shape, self.value, self._side)
        return self._padded(data, sizes, place)

    def _padded(self, data: Tensor, sizes: np.ndarray, place: Place) -> Padded:
        batch = Padded(data, torch.from_numpy(sizes), self._dims, self._side)
        if self.side is None and place.masked is not None:
            batch._side_is_default = True
        return batch

    def _padded_shape(
        self, like: Tensor, sizes: np.ndarray, dims: tuple[int, ...], place: Place
    ) -> list[int]:
        """The batch's shape, for `sizes` [B, len(dims)] and the other dims of `like`."""
        if self.size is None:
            widths = list(map(max, sizes.T.tolist()))
            if shapes := cast(Shapes, self.shapes):
                cheapest(shapes, sizes.T, place.name, place.path)
                [chosen] = cheapest(shapes, np.array([widths]).T, lambda _: "the batch", place.path)
                widths = list(shapes[chosen])
            if self.multiple_of != 1:
                steps = spread(self.multiple_of, len(dims))
                widths = [-(-n // m) * m for n, m in zip(widths, steps, strict=True)]
        else:
            widths = list(spread(self.size, len(dims)))
            for position, column in np.argwhere(sizes > widths)[:1].tolist():
                raise place.error(
                    f"{place.name(position)} has size {sizes[position, column]} in dim "
                    f"{dims[column]}, and {self!r} has room for {widths[column]}.",
                    "raise size, or shorten the sample yourself in __getitem__.",
                )
        shape = list(like.shape)
        for dim, width in zip(dims, widths, strict=True):
            shape[dim] = width
        shape = [len(sizes), *shape]
        check_padded_size(shape, like.element_size(), sizes, widths, place)
        return shape


def _other_dims(sample: Tensor, dims: tuple[int, ...]) -> set[int]:
    return set(range(sample.dim())) - {dim % sample.dim() for dim in dims}

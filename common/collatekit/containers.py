"""`Padded` and `Packed`: the two forms that a batch of variable-size tensors takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from ._core.assemble import length_mask, pad_by_scatter
from ._core.devices import allows_non_blocking, send
from ._core.dtypes import check_pad_value
from ._core.errors import CollateError, Place
from ._core.ignoring import DEFAULT_ZERO, IGNORE, DefaultZero, holds_ignore_index
from ._core.limits import check_padded_size
from ._core.nested import map_method, mapped
from ._core.pooling import Pooling, segment_sums
from ._core.reading_masks import checked_dims, dims_of_mask, sizes_from_lengths, sizes_from_mask
from ._core.records import Container
from ._core.torch_private import register_container
from .batch import Device, uncollate

Self = TypeVar("Self", bound="_NoTensor")


class _NoTensor(Container, Pooling):
    """It moves as a tensor does, and says what to pass instead where it is taken for one."""

    _instead: ClassVar[str]
    _to: Callable[..., Any]

    def to(
        self: Self,
        device: Device | torch.dtype | None = None,
        dtype: torch.dtype | None = None,
        non_blocking: bool = False,
    ) -> Self:
        """Return the batch with its tensors moved or cast.

        The `sizes` of a `Padded` stay on the CPU. The `offsets` of a `Packed` move with its values.

        Args:
            device: Where the batch goes. As for a tensor, a dtype may stand here instead.
            dtype: The new dtype of the data or the values.
            non_blocking: Whether to copy without waiting, which takes effect on CUDA only.
        """
        if isinstance(device, torch.dtype):
            device, dtype = None, device
        return self._to(device, dtype, non_blocking and allows_non_blocking(device))

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> Any:
        name = getattr(function, "__name__", function)
        raise TypeError(f"{name}() got a {cls.__name__}, which is no tensor. {cls._instead}")

    def __getattr__(self, name: str) -> Any:
        cls, of_tensors = type(self), name[0] != "_" and hasattr(Tensor, name)
        hint = f", since it is no tensor. {cls._instead}" if of_tensors else ""
        raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}{hint}")


# Dataclasses, since those are what Lightning looks into, for the batch size and for floats to cast.
@dataclass(eq=False, repr=False)
class Padded(_NoTensor):
    """Samples padded to one shape, with the size that each really has. `Pad` makes these.

    `from_lengths` and `from_mask` wrap a batch that is padded already. `len()` is the number of
    samples. It is a dataclass and a pytree, and `torch.load` reads it once collatekit is imported.

    Args:
        data: The padded tensor, [B, *padded sample shape].
        sizes: Each sample's real size in each of `dims`, as int64 [B, len(dims)]. It stays on the
            CPU when the data moves.
        dims: The dims of one sample that were padded, so not counting the batch dim.
        side: The side that the padding is on, "right" or "left".

    >>> batch = Padded(torch.tensor([[1.0, 3.0], [5.0, 0.0]]), sizes=torch.tensor([[2], [1]]))
    >>> batch.mask.tolist(), batch.mean().tolist()
    ([[True, True], [True, False]], [2.0, 5.0])
    """

    data: Tensor
    sizes: Tensor
    dims: tuple[int, ...] = (0,)
    side: str = "right"

    _side_is_default = False  # set only on the way to a plain batch, where its Pad named no side
    _instead = (
        "Pass its .data, and leave the padding out with its .mask. Or wrap the model in "
        "collatekit.masked(), which takes it whole."
    )

    @classmethod
    def from_lengths(
        cls, data: Tensor, lengths: Tensor | Sequence[int], *, dim: int = 1, side: str = "right"
    ) -> "Padded":
        """Wrap a batch that your own collate function padded, without a copy.

        Args:
            data: The padded tensor, with the batch in dim 0.
            lengths: Each sample's real length, [B]. Lengths on a device are copied to the CPU,
                which waits for that device.
            dim: The padded dim. It counts in `data`, so 1 is the dim after the batch.
            side: The side that the padding is on, "right" or "left".

        >>> Padded.from_lengths(torch.tensor([[5, 6, 7], [8, 0, 0]]), [3, 1]).unbind()
        [tensor([5, 6, 7]), tensor([8])]
        """
        if side not in ("right", "left"):
            raise CollateError(f'from_lengths got side={side!r}.\nFix: use "right" or "left".')
        checked_dims(data, [dim])
        return cls(data, sizes_from_lengths(data, lengths, dim), _in_one_sample([dim]), side)

    @classmethod
    def from_mask(
        cls, data: Tensor, mask: Tensor, *, dims: int | Sequence[int] | None = None
    ) -> "Padded":
        """Wrap a batch that comes with an `attention_mask` or a `pixel_mask`, without a copy.

        The padding may be on either side. A mask with holes is refused.

        Args:
            data: The padded tensor, with the batch in dim 0.
            mask: [B, *padded dims], which is 1 or True on real positions. A mask on a device is
                copied to the CPU, which waits for that device.
            dims: The padded dims, which count in `data`. They are needed only if the mask fits
                `data` in two ways.

        >>> batch = Padded.from_mask(torch.tensor([[5, 6], [0, 8]]), torch.tensor([[1, 1], [0, 1]]))
        >>> batch.side, batch.unbind()
        ('left', [tensor([5, 6]), tensor([8])])
        """
        mask = torch.as_tensor(mask)
        dims = dims_of_mask(data, mask, [dims] if isinstance(dims, int) else dims)
        sizes, side = sizes_from_mask(mask)
        return cls(data, sizes, _in_one_sample(dims), side)

    @property
    def _axes(self) -> list[int]:
        """`dims`, as dims of `data`."""
        return [dim + 1 if dim >= 0 else dim + self.data.dim() for dim in self.dims]

    @property
    def lengths(self) -> Tensor:
        """Each sample's length [B], on the CPU, where `pack_padded_sequence` wants it.

        This needs a batch with one padded dim.
        """
        self._need_one_dim("lengths")
        return self.sizes[:, 0].cpu()

    @property
    def mask(self) -> Tensor:
        """A bool tensor [B, *padded dims] that is True on real positions. It comes from `sizes`."""
        axes = self._axes
        if len(axes) == 1 and self.data.is_cpu and (sizes := _in_numpy(self.sizes)) is not None:
            return torch.from_numpy(length_mask(sizes[:, 0], self.data.shape[axes[0]], self.side))
        return self._mask([0, *sorted(axes)])

    @property
    def broadcast_mask(self) -> Tensor:
        """`mask`, with a 1 for every other dim of `data`. Use this one to multiply.

        On images, `data * mask` is silently wrong when the batch size equals the channel count.
        """
        return self._mask(list(range(self.data.dim())))

    def _mask(self, kept_axes: list[int]) -> Tensor:
        sizes = send(self.sizes, self.data.device)
        masks = []
        for column, axis in enumerate(self._axes):
            width = self.data.shape[axis]
            steps = torch.arange(width, device=sizes.device)
            real = (steps if self.side == "right" else steps.flip(0)) < sizes[:, column, None]
            shape = [self.data.shape[a] if a in (0, axis) else 1 for a in kept_axes]
            masks.append(real.view(shape))
        mask = masks[0]
        for other in masks[1:]:
            mask = mask & other
        return mask

    def unbind(self) -> list[Tensor]:
        """Return a list of the samples without their padding, as views of `data`."""
        axes, samples = self._axes, []
        for sample, sizes in zip(self.data.unbind(), self.sizes.tolist(), strict=True):
            for axis, size in zip(axes, sizes, strict=True):
                start = 0 if self.side == "right" else self.data.shape[axis] - size
                sample = sample.narrow(axis - 1, start, size)
            samples.append(sample)
        return samples

    def to_packed(self) -> "Packed":
        """Return the same samples as a `Packed`. This needs a batch with one padded dim."""
        self._need_one_dim("to_packed()")
        axis, lengths, device = self._axes[0], self.lengths, self.data.device
        # The places are found on the host: indexing with the mask would wait for the device.
        steps = torch.arange(self.data.shape[axis], device="cpu")
        real = (steps if self.side == "right" else steps.flip(0)) < lengths[:, None]
        rows, columns = send(real.nonzero().T, device)
        values = self.data.movedim(axis, 1)[rows, columns].movedim(0, axis - 1)
        return Packed(values, _offsets_of(lengths), self.dims[0])

    def with_data(self, tensor: Tensor) -> "Padded":
        """Return a `Padded` with the same sizes around `tensor`, such as the embedded tokens.

        The tensor must have the batch dim and the padded dims of `data`. Its others may differ.
        """
        other = Padded(tensor, self.sizes, self.dims, self.side)
        fits = all(0 < axis < tensor.dim() for axis in other._axes)
        if not fits or other._extent() != self._extent():
            raise CollateError(
                f"with_data got {list(tensor.shape)} for a batch of {list(self.data.shape)}.\n"
                f"Fix: keep the batch dim and the padded sample dims {self.dims} as they are."
            )
        return other

    def _to(self, device: Device | None, dtype: torch.dtype | None, non_blocking: bool) -> "Padded":
        data = self.data.to(device=device, dtype=dtype, non_blocking=non_blocking)
        return Padded(data, self.sizes, self.dims, self.side)

    def pin_memory(self) -> "Padded":
        """Return a copy in pinned memory. `DataLoader(pin_memory=True)` calls this."""
        return Padded(self.data.pin_memory(), self.sizes.pin_memory(), self.dims, self.side)

    def _contents(self) -> Tensor:
        return self.data

    _with_contents = with_data

    def _plain_mask(self, place: Place) -> Tensor:
        return self.mask

    def _numbers(self, what: str) -> Tensor:
        return self.data

    def _counts(self) -> Tensor:
        return send(self.sizes.prod(1), self.data.device)

    def _reduce(self, x: Tensor, how: str, neutral: float) -> Tensor:
        # Not a product with the mask, which would let a NaN in the padding through.
        return getattr(x.masked_fill(~self.broadcast_mask, neutral), how)(self._axes)

    def _softmax(self, x: Tensor, dtype: torch.dtype) -> "Padded":
        padding, axes, last = ~self.broadcast_mask, self._axes, range(-len(self.dims), 0)
        # An empty sample's padding stays finite, since a row of -inf gives NaN.
        fill = torch.where(self._counts() > 0, -torch.inf, 0).view(-1, *[1] * (x.dim() - 1))
        scores = torch.where(padding, fill.to(x.dtype), x).movedim(axes, tuple(last))
        shares = scores.flatten(last[0]).softmax(-1).view(scores.shape).movedim(tuple(last), axes)
        return self.with_data(shares.masked_fill(padding, 0).to(dtype))

    def _extent(self) -> list[int]:
        return [self.data.shape[axis] for axis in (0, *self._axes)]

    def _need_one_dim(self, what: str) -> None:
        if len(self.dims) != 1:
            raise CollateError(
                f"{what} needs one padded dim, and this batch has {len(self.dims)}.\n"
                "Fix: use sizes, mask or unbind()."
            )

    def __len__(self) -> int:
        return self.data.shape[0]

    def __repr__(self) -> str:
        return f"Padded(data={_summary(self.data)}, dims={self.dims}, side={self.side!r})"


@dataclass(eq=False, repr=False)
class Packed(_NoTensor):
    """Samples joined end to end, with no padding. `Pack` and `Maybe` make these.

    `len()` is the number of samples, and `lengths` [B] is the number of items in each. It is a
    dataclass and a pytree, and `torch.load` reads it once collatekit is imported.

    Args:
        values: The items of all samples. That is one tensor, or what `each` gave in `Pack(each)`.
        offsets: int64 [B + 1]. Sample i owns the items from offsets[i] up to offsets[i + 1], so
            `EmbeddingBag` needs `include_last_offset=True`. They follow the values to their device.
        dim: The dim of `values` along which the samples are joined.

    >>> batch = Packed(torch.tensor([5, 6, 7, 8]), offsets=torch.tensor([0, 3, 4]))
    >>> batch.batch_index.tolist(), batch.positions.tolist(), batch.sum().tolist()
    ([0, 0, 0, 1], [0, 1, 2, 0], [18, 8])
    """

    def _get_lengths(self) -> Tensor:
        """The number of items in each sample, [B]."""
        return self.offsets.diff()

    def _set_lengths(self, lengths: Tensor) -> None:
        self.offsets = _offsets_of(lengths)

    # The first field, since Lightning takes the first tensor's length for the batch size.
    lengths: Tensor = field(init=False, default=property(_get_lengths, _set_lengths))  # type: ignore[assignment]
    values: Any
    offsets: Tensor
    dim: int = 0

    _moved = (None, None)  # offsets on a device, and the lengths that they had on the CPU
    _instead = "Pass its .values with its .offsets or .batch_index, or use to_padded()."

    def __post_init__(self) -> None:
        """Offsets on the CPU follow the values to their device, where pooling needs them."""
        items = self.values
        while isinstance(items, Container):
            items = items._contents()
        if not (isinstance(items, Tensor) and isinstance(self.offsets, Tensor)):
            return  # as for text, or for what a pytree puts in place of the tensors
        if self.offsets.is_cpu and not items.is_cpu:
            lengths, self.offsets = self.lengths, send(self.offsets, items.device)
            self._moved = self.offsets, lengths  # type: ignore[assignment]

    @property
    def batch_index(self) -> Tensor:
        """The sample that each item came from, [items]."""
        return torch.repeat_interleave(self.lengths, output_size=self._item_count())

    @property
    def positions(self) -> Tensor:
        """Each item's place in its sample, [items]."""
        starts = self.offsets[self.batch_index]
        return torch.arange(len(starts), device=starts.device) - starts

    def unbind(self) -> list[Any]:
        """Return a tensor for each sample, or a list of its items where `values` is no tensor."""
        lengths = self._host_lengths().tolist()
        if isinstance(self.values, Tensor):
            return list(self.values.split(lengths, self.dim)) if lengths else []
        items = uncollate(self.values) if self._item_count() else []
        return [items[start:stop] for start, stop in pairwise([0, *accumulate(lengths)])]

    def to_padded(self, value: complex = DEFAULT_ZERO) -> Padded:
        """Return the same samples as a `Padded`, with the padding on the right.

        Args:
            value: The number in the padding. Without one it pads with 0, but refuses integers on
                the CPU whose only negative value is -100, as in a loss's targets.
        """
        items = self._numbers("to_padded()").movedim(self.dim, 0)
        # Values on a device aren't read, since that would wait for it.
        if isinstance(value, DefaultZero) and items.is_cpu and holds_ignore_index(items):
            raise CollateError(
                f"to_padded() has no value, and the only negative one here is {IGNORE}, as in a "
                f"loss's targets.\nFix: use to_padded({IGNORE}), or to_padded(0) if 0 is meant."
            )
        lengths = np.array(self._host_lengths().tolist(), np.int64)
        sizes, shape = lengths[:, None], [len(self), int(lengths.max(initial=0)), *items.shape[1:]]
        value = value.item() if hasattr(value, "item") else value  # a NumPy or torch scalar
        check_pad_value(value, items.dtype, Place())
        check_padded_size(shape, items.element_size(), sizes, shape[1:2], Place())
        data = pad_by_scatter(items, lengths, shape, value, "right")
        data = data.movedim(1, self.dim % items.dim() + 1).contiguous()
        return Padded(data, torch.from_numpy(sizes), (self.dim,))

    def to_nested(self) -> Tensor:
        """Return a nested tensor in torch's jagged layout, which shares `values`."""
        values = self._numbers("to_nested()")
        lengths = self._host_lengths().tolist()
        return torch.nested.nested_tensor_from_jagged(
            values,
            self.offsets,
            jagged_dim=self.dim % values.dim() + 1,
            min_seqlen=min(lengths, default=0),
            max_seqlen=max(lengths, default=0),
        )

    def with_values(self, tensor: Tensor) -> "Packed":
        """Return a `Packed` with the same offsets around `tensor`, which has a value per item."""
        items = self._item_count()
        if not -tensor.dim() <= self.dim < tensor.dim() or tensor.shape[self.dim] != items:
            raise CollateError(
                f"with_values got {list(tensor.shape)} for a batch of {items} items.\n"
                f"Fix: pass one value per item along dim {self.dim}."
            )
        if tensor.device != self.offsets.device:
            return Packed(tensor, _offsets_of(self._host_lengths()), self.dim)
        return self._around(tensor, self.offsets)

    def _to(self, device: Device | None, dtype: torch.dtype | None, non_blocking: bool) -> "Packed":
        values = map_method(self.values, "to", device, dtype, non_blocking=non_blocking)
        return self._copy(values, self.offsets.to(device=device, non_blocking=non_blocking))

    def pin_memory(self) -> "Packed":
        """Return a copy in pinned memory. `DataLoader(pin_memory=True)` calls this."""
        values = map_method(self.values, "pin_memory")
        return self._copy(values, self.offsets.pin_memory())

    def _copy(self, values: Any, offsets: Tensor) -> "Packed":
        """The same field, around its own values after a move or a cast."""
        other = self._around(values, offsets)
        if self._absent is not None:
            other._absent = self._absent
        return other

    def _around(self, values: Any, offsets: Tensor) -> "Packed":
        """The same samples. Their lengths stay known on the CPU, so that no one waits for them."""
        other = Packed(values, offsets, self.dim)
        if not offsets.is_cpu and (self.offsets.is_cpu or self._moved[0] is self.offsets):
            other._moved = offsets, self._host_lengths()  # type: ignore[assignment]
        return other

    def _host_lengths(self) -> Tensor:
        offsets, lengths = self._moved
        return lengths if offsets is self.offsets else self.lengths.cpu()  # type: ignore[return-value]

    def _contents(self) -> Any:
        return self.values

    def _with_contents(self, values: Any) -> "Packed":
        return self._copy(values, self.offsets)

    def _plain_mask(self, place: Place) -> Tensor:
        """[B, longest], True where a sample has an item. A `Maybe` has one column, always."""
        lengths = self._host_lengths().numpy()
        longest = int(lengths.max(initial=1))
        instead = "leave out masks= and plain=True, and use the Packed field's offsets"
        check_padded_size([len(self), longest], 1, lengths[:, None], [longest], place, instead)
        return torch.arange(longest, device=self.offsets.device) < self.lengths[:, None]

    def _counts(self) -> Tensor:
        return self.lengths

    def _reduce(self, x: Tensor, how: str, neutral: float) -> Tensor:
        items = x.movedim(self.dim, 0)
        if how == "sum":
            return segment_sums(items, self.offsets, self._longest_at_most())
        start = items.new_full((len(self), *items.shape[1:]), neutral)
        owners = self.batch_index.view(-1, *[1] * (items.dim() - 1)).expand_as(items)
        return start.scatter_reduce(0, owners, items, how)

    def _softmax(self, x: Tensor, dtype: torch.dtype) -> "Packed":
        def by_item(per_sample: Tensor) -> Tensor:
            return per_sample.index_select(0, self.batch_index).movedim(0, self.dim)

        weights = (x - by_item(self._reduce(x.detach(), "amax", -torch.inf))).exp()
        return self.with_values((weights / by_item(self._reduce(weights, "sum", 0))).to(dtype))

    def _longest_at_most(self) -> int:
        """The longest sample's length, or all items' count where that length would take a wait."""
        on_host = self.offsets.is_cpu or self._moved[0] is self.offsets
        lengths = _in_numpy(self._host_lengths()) if on_host else None
        return self._item_count() if lengths is None else int(lengths.max(initial=0))

    def _item_count(self) -> int:
        if isinstance(self.values, Tensor):
            return self.values.shape[self.dim]
        return int(self._host_lengths().sum())

    def _numbers(self, what: str) -> Tensor:
        if self._absent is not None and isinstance(self.values, Tensor):
            field = f'the field "{self._absent}"' if self._absent else "a value"
            raise CollateError(
                f"{what} can't know its shape, since no sample of this batch has {field}.\n"
                "Fix: state one value's shape, as in Maybe(Stack(), shape=(3,)), or shape=() for "
                "a single number."
            )
        if not isinstance(self.values, Tensor):
            raise CollateError(
                f"{what} needs values that are one tensor, and these are {_summary(self.values)}.\n"
                "Fix: reduce each item to a tensor first, and pass that to with_values()."
            )
        return self.values

    def __len__(self) -> int:
        return self.offsets.shape[0] - 1

    def __repr__(self) -> str:
        return f"Packed(values={_summary(self.values)}, samples={len(self)}, dim={self.dim})"


def tight(batch: Any) -> Any:
    """Without the padding that no sample needs, as `size` and `multiple_of` add it."""

    def trim(part: Any) -> Any:
        if isinstance(part, Packed):
            return part._with_contents(tight(part.values))
        if not isinstance(part, Padded) or len(part) == 0:
            return part
        data = part.data
        for axis, size in zip(part._axes, part.sizes.amax(0).tolist(), strict=True):
            data = data.narrow(axis, 0 if part.side == "right" else data.shape[axis] - size, size)
        return Padded(data.contiguous(), part.sizes, part.dims, part.side)

    return mapped(batch, trim)


def _in_one_sample(dims: Sequence[int]) -> tuple[int, ...]:
    """Dims of a batch, as `Padded.dims` counts them. One that counts from the end stays so."""
    return tuple(dim - 1 if dim > 0 else dim for dim in dims)


def _in_numpy(sizes: Tensor) -> np.ndarray | None:
    """NumPy has less overhead per call. None under a compiler or a tracer, which can't follow."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(sizes) is not Tensor:
        return None
    # Inside a torch.func transform, a tensor looks plain but has no memory of its own.
    if not sizes.is_cpu or torch.func.debug_unwrap(sizes) is not sizes:
        return None
    try:
        return sizes.numpy()
    except RuntimeError:  # torch.func.grad wraps even the tensors that it wasn't given
        return None


def _offsets_of(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def _summary(value: Any) -> str:
    if isinstance(value, Tensor):
        device = "" if value.is_cpu else f" on {value.device}"
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{device}"
    if isinstance(value, Padded | Packed):
        return repr(value)
    return "list" if isinstance(value, list) else type(value).__name__


def _register(cls: type, tensors: tuple[str, ...], settings: tuple[str, ...]) -> None:
    def flatten(batch: Any) -> tuple[dict[str, Any], Any]:
        return {n: getattr(batch, n) for n in tensors}, tuple(getattr(batch, n) for n in settings)

    register_container(cls, flatten, lambda leaves, context: cls(*leaves, *context))
    torch.serialization.add_safe_globals([cls])


_register(Padded, ("data", "sizes"), ("dims", "side"))
_register(Packed, ("values", "offsets"), ("dim",))

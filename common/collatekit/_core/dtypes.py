"""Choose one dtype for a field, and cast to it without losing values."""

import cmath
import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .errors import Place

# torch promotes none of these.
_SIGNED = {torch.uint16: torch.int32, torch.uint32: torch.int64, torch.uint64: torch.int64}


def is_whole(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def promote(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """The dtype that `torch.cat` would give, whatever the order."""
    distinct = set(dtypes)
    if len(distinct) <= 1:
        return distinct.pop() if distinct else torch.get_default_dtype()
    return functools.reduce(torch.promote_types, (_SIGNED.get(d, d) for d in distinct))


def can_hold(dtype: torch.dtype, value: complex) -> bool:
    """Whether `value` survives in `dtype`. Floats may be rounded; integers must stay exact."""
    if isinstance(value, complex):
        return dtype.is_complex
    if is_whole(dtype):
        low, high = (0, 1) if dtype == torch.bool else _range(dtype)
        return low <= value <= high and value == int(value)
    if isinstance(value, int):
        fits = abs(value) <= torch.finfo(dtype).max
        return fits and torch.tensor(float(value), dtype=dtype).item() == value
    return not cmath.isfinite(value) or abs(value) <= torch.finfo(dtype).max


def check_pad_value(value: complex, dtype: torch.dtype, place: Place) -> None:
    is_zero = value == 0 and not isinstance(value, complex)
    if not is_zero and not (isinstance(value, int | float | complex) and can_hold(dtype, value)):
        wide = {int: torch.int64, complex: torch.complex128}.get(type(value), torch.float64)
        raise place.error(
            f"{dtype} can't hold the pad value {value!r}.",
            f"choose another value, or a dtype that holds it, as in Pad({value}, dtype={wide}).",
        )


def check_one_scale(tensors: Sequence[Tensor], place: Place) -> None:
    """Refuse images of bytes, from 0 to 255, beside floats that were scaled or normalised."""
    if len({tensor.dtype for tensor in tensors}) < 2:
        return
    raw = scaled = None
    for position, image in enumerate(tensors):
        if image.dim() < 2 or not image.numel() or image.is_meta or image.is_sparse:
            continue
        if image.dtype in (torch.uint8, torch.uint16) and image.int().max() > 1:
            raw = position
        elif image.is_floating_point() and (image.min() < 0 or 0 < image.max() <= 1):
            scaled = position
    if raw is not None and scaled is not None:
        dtype, (low, high) = tensors[raw].dtype, tensors[scaled].detach().aminmax()
        raise place.error(
            f"{place.name(raw)} is {dtype}, but {place.name(scaled)} holds floats from "
            f"{low:.3g} to {high:.3g}.",
            f"bring all to one scale and dtype in __getitem__, as in image / {_range(dtype)[1]}. "
            "If they have one scale already, convert the integers to float there.",
            cause="Some images were scaled and others were not.",
        )


def first_lost(tensor: Tensor, cast: Tensor, rounds: bool) -> complex | None:
    """A value of `tensor` that `cast` changed. Floats may be rounded, and integers if `rounds`."""
    source, target = tensor.dtype, cast.dtype
    if source == torch.bool or tensor.numel() == 0 or tensor.is_meta:
        return None
    if tensor.is_sparse:
        values = tensor.coalesce().values()
        return first_lost(values, values.to(target), rounds)
    if is_whole(target):
        lost = cast.to(source) != tensor
        if not source.is_complex:  # a wrapped sign survives the way back
            lost |= (cast.float() < 0) != (tensor.float() < 0)
    else:
        lost = cast.isinf() & ~tensor.isinf()
        if is_whole(source) and not rounds:
            lost |= (cast.real if target.is_complex else cast).to(source) != tensor
        if source.is_complex and not target.is_complex:
            lost |= tensor.imag != 0
    return tensor.flatten()[int(lost.flatten().nonzero()[0])].item() if lost.any() else None


def _range(dtype: torch.dtype) -> tuple[int, int]:
    info = torch.iinfo(dtype)
    return info.min, info.max

"""Turn a field's values (tensors, arrays, lists, numbers, images) into tensors of one dtype."""

import array
import functools
import operator
import struct
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .columns import Flat
from .dtypes import check_one_scale, first_lost, is_whole, promote
from .errors import CollateError, Place
from .ignoring import ID_DTYPES
from .limits import MAX_LIST_DIMS, check_nesting, too_deep
from .palettes import check_palettes, has_palette
from .records import is_from, is_number_series
from .rounding import are_small, check_rounding, surely_stay_apart, tables
from .tables import check_column_names, is_table_or_row

NUMBERS = (int, float, complex, np.number, np.bool_)
SEQUENCES = (list, tuple, range, deque)
_EXACT = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}

# A tensor that holds a value exactly, and the dtype that the value stands for. The two differ for
# Python floats, which stay float64 until the field's dtype is known. An empty list has no dtype.
Exact = tuple[Tensor, torch.dtype | None]


def is_numeric(value: Any) -> bool:
    """Whether `value` is a number, or an array or image of numbers. Lists don't count."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biufc"
    known = isinstance(value, (Tensor, array.array, range, *NUMBERS))
    return known or _is_image(value) or is_number_series(value)


def is_number_type(cls: type) -> bool:
    return issubclass(cls, NUMBERS) and cls is not np.timedelta64  # an integer, to NumPy


def describe(value: Any) -> str:
    if value is None:
        return "None"
    if isinstance(value, np.ndarray):
        return f"an array of {value.dtype}"
    name = type(value).__name__
    return f"{'an' if name[0] in 'aeiouAEIOU' else 'a'} {name}"


def to_tensors(
    values: Sequence[Any],
    dtype: torch.dtype | None,
    place: Place,
    for_classes: bool = False,
    dims: Sequence[int] = (),
) -> list[Tensor]:
    """One tensor per value, all of `dtype`, or of the promoted dtype if that is None.

    `for_classes` says that the rule is one for label maps, so a palette image's indices are meant.
    `dims` are those in which the rule lets the values differ.
    """
    if set(map(type, values)) == {Tensor}:
        kinds = {(tensor.dtype, tensor.is_cpu, tensor.layout) for tensor in values}
        if kinds == {(dtype or values[0].dtype, True, torch.strided)}:
            return list(values)

    exact = [_exact(value, place, position) for position, value in enumerate(values)]
    for position, (tensor, _) in enumerate(exact):
        first = exact[0][0]
        if (tensor.device, tensor.layout) != (first.device, first.layout):
            raise place.error(
                f"{place.name(0)} is {first.layout} on {first.device} but "
                f"{place.name(position)} is {tensor.layout} on {tensor.device}.",
                "return CPU tensors of one layout from __getitem__, and move the batch in the "
                "training loop with to_device(batch, device).",
            )
    if named := find(values, is_table_or_row):
        ndim = max(tensor.dim() for tensor, _ in exact)
        check_column_names(named, -1 in dims or ndim - 1 in dims, place)
    if images := find(values, has_palette):
        check_palettes(images, for_classes or dtype in ID_DTYPES, place)
    check_one_scale([tensor for tensor, _ in exact], place)
    target = dtype or _common_dtype(exact) or torch.get_default_dtype()
    # Integers are rounded only as measurements: among floats, or as one float32 feature a sample.
    is_feature = target.itemsize >= 4 and not any(tensor.dim() for tensor, _ in exact)
    rounds = is_feature or not all(is_whole(x.dtype) for x, _ in exact if x.numel())
    tensors = [_cast(tensor, target, rounds, place, i) for i, (tensor, _) in enumerate(exact)]
    if dtype is None:
        _check_rounding([tensor for tensor, _ in exact], values, target, place)
    return tensors


def find(values: Sequence[Any], is_wanted: Callable[[Any], bool]) -> list[tuple[int, Any]]:
    """Those among the values and inside their lists, each with its value's position."""
    found = []
    for position, value in enumerate(values):
        if isinstance(value, SEQUENCES):
            if value and not isinstance(value[0], NUMBERS):
                found += [(position, item) for _, item in find(value, is_wanted)]
        elif type(value) not in (Tensor, np.ndarray) and is_wanted(value):
            found.append((position, value))
    return found


def _check_rounding(
    exact: list[Tensor], values: Sequence[Any], target: torch.dtype, place: Place
) -> None:
    is_readable = type(exact[0]) is Tensor and not (exact[0].is_meta or exact[0].is_sparse)
    if not (target.is_floating_point and is_readable):
        return
    if all(x.dtype == target for x in exact) and not any(map(_mixes_dtypes, values)):
        return
    filled = [i for i, x in enumerate(exact) if x.numel()]
    arrays = [exact[i].double().numpy(force=True) for i in filled]
    if not arrays or are_small(np.concatenate(arrays, axis=None), target):
        return
    if not all(surely_stay_apart(table, target) for table in tables(arrays)):
        numbers = [np.array([*_python_numbers(values[i], place)], object) for i in filled]
        samples = [own.reshape(x.shape) for own, x in zip(numbers, arrays, strict=True)]
        check_rounding(samples, target, place)


def _mixes_dtypes(value: Any) -> bool:
    """Whether this is a list that may have been rounded already, on its way to one tensor."""
    if not isinstance(value, SEQUENCES):
        return False
    dtypes = {getattr(item, "dtype", None) for item in value}
    return None in dtypes or len(dtypes) > 1


def _python_numbers(value: Any, place: Place) -> Iterator[float]:
    if isinstance(value, int | float):
        yield value.item() if isinstance(value, np.generic) else value
    elif isinstance(value, SEQUENCES):
        for item in value:
            yield from _python_numbers(item, place)
    else:
        yield from _exact(value, place, 0)[0].flatten().tolist()


def from_flat(flat: Flat, dtype: torch.dtype | None) -> Tensor | None:
    """The fast path: what these Python numbers become. None means "take the slow path"."""
    numbers = flat.numbers
    if len(numbers) == 0 or numbers.dtype == np.uint64:
        return None
    python_type = {"b": bool, "f": float}.get(numbers.dtype.kind, int)
    if dtype is None:
        dtype = _python_dtype(python_type)
        if python_type is float and not _flat_stays_apart(flat, dtype):
            return None
    # The usual cases need no pass over the values to see that they fit.
    if dtype == torch.int64 and python_type is int:
        return torch.from_numpy(numbers.astype(np.int64, copy=not numbers.flags.writeable))
    if dtype == torch.float32 and python_type is float:
        try:
            with np.errstate(over="raise"):
                return torch.from_numpy(numbers.astype(np.float32))
        except FloatingPointError:
            return None
    tensor = torch.from_numpy(numbers.astype(_EXACT[python_type]))
    cast = tensor.to(dtype)
    return cast if cast is tensor or first_lost(tensor, cast, rounds=False) is None else None


def _flat_stays_apart(flat: Flat, dtype: torch.dtype) -> bool:
    numbers, lengths = flat
    if are_small(numbers, dtype):
        return True
    width = 1 if lengths is None or (lengths != lengths[0]).any() else lengths[0]
    if width > 1 and not surely_stay_apart(numbers.reshape(-1, width), dtype):
        return False
    return surely_stay_apart(numbers[:, None], dtype)


def flatten(values: list[Any]) -> Flat | None:
    """Python numbers of one type, or flat lists of them, in one conversion. Else None."""
    numbers, lengths = values, None
    if type(values[0]) is list:
        if set(map(type, values)) != {list}:
            return None
        lengths = np.fromiter(map(len, values), np.int64, len(values))
        numbers = functools.reduce(operator.iadd, values, [])
    python_type = type(numbers[0]) if numbers else None
    if python_type not in (int, float, bool):
        return None
    try:
        if python_type is int:  # this refuses floats by itself, which saves a pass over the types
            packed = bytearray(struct.pack(f"{len(numbers)}q", *numbers))
            whole = np.frombuffer(packed, np.int64)
            # A NumPy or torch integer among them shows in the type of their sum.
            return Flat(whole, lengths) if type(sum(numbers)) is int else None
        if set(map(type, numbers)) == {python_type}:
            return Flat(np.array(numbers, _EXACT[python_type]), lengths)
    except (struct.error, TypeError, OverflowError):
        pass
    return None


def _python_dtype(python_type: type) -> torch.dtype:
    if python_type is complex:
        return torch.promote_types(torch.get_default_dtype(), torch.complex64)
    return {bool: torch.bool, int: torch.int64}.get(python_type, torch.get_default_dtype())


def _is_image(value: Any) -> bool:
    return is_from(type(value), "PIL.Image", "Image")


def _common_dtype(exact: Sequence[Exact]) -> torch.dtype | None:
    # torch.tensor([]) is float32 by accident, so empty values have a say only among themselves.
    dtypes = [dtype for tensor, dtype in exact if dtype and tensor.numel()]
    dtypes = dtypes or [dtype for _, dtype in exact if dtype]
    return promote(dtypes) if dtypes else None


def _cast(tensor: Tensor, dtype: torch.dtype, rounds: bool, place: Place, position: int) -> Tensor:
    if tensor.dtype == dtype:
        return tensor
    cast = tensor.to(dtype)
    lost = first_lost(tensor, cast, rounds)
    if lost is not None:
        raise place.error(
            f"{place.name(position)} holds {lost}, which {dtype} can't hold.",
            f"give the field's rule a dtype that can, such as dtype={tensor.dtype}.",
        )
    return cast


def _exact(value: Any, place: Place, position: int) -> Exact:
    if isinstance(value, Tensor):
        if value.is_nested:
            raise _not_numeric("a nested tensor", place, position)
        tensor = _plain_tensor(value if value.layout == torch.strided else value.to_sparse_coo())
    elif isinstance(value, SEQUENCES):
        return _from_sequence(value, place, position)
    elif _is_image(value):
        pixels = np.array(value.convert("L") if value.mode == "1" else value)  # [H, W] or [H, W, C]
        tensor = _from_array(np.atleast_3d(pixels), place, position).permute(2, 0, 1)
    elif hasattr(value, "__array__") or isinstance(value, array.array):  # np.float64 stops here
        if np.ma.is_masked(value):
            raise place.error(
                f"{place.name(position)} is a masked array, and a tensor would lose its mask.",
                "return array.filled(value) from __getitem__, with the mask as another field.",
            )
        value = np.asarray(value)
        if value.dtype == object:
            return _exact(value.tolist(), place, position)
        tensor = _from_array(value, place, position)
    elif isinstance(value, NUMBERS):
        tensor, dtype = _from_sequence([value], place, position)
        return tensor[0], dtype
    else:
        raise _not_numeric(describe(value), place, position)
    return tensor, tensor.dtype


def _plain_tensor(tensor: Tensor) -> Tensor:
    """Without a subclass, whose metadata is one sample's."""
    if type(tensor) is Tensor or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return tensor  # with a dispatch of its own, the class is what holds the values
    return Tensor.as_subclass(tensor, Tensor)


def _from_array(value: np.ndarray, place: Place, position: int) -> Tensor:
    if value.dtype.kind in "mM":
        elapsed = "value" if value.dtype.kind == "m" else "(value - start)"
        raise place.error(
            f"{place.name(position)} holds {value.dtype}, and a tensor has no unit of time.",
            f"return {elapsed} / np.timedelta64(1, 's') from __getitem__ for seconds, or give the "
            "field Keep().",
        )
    if value.dtype.kind not in "biufc":
        raise _not_numeric(describe(value), place, position)
    # torch can't wrap arrays that are flipped, byte-swapped, read-only or oddly strided.
    odd_strides = any(stride < 0 or stride % value.itemsize for stride in value.strides)
    if odd_strides or not (value.dtype.isnative and value.flags.writeable and value.flags.aligned):
        value = value.astype(value.dtype.newbyteorder("="), order="C")
    try:
        return torch.from_numpy(value.view(value.dtype.str))  # the view turns ulonglong into uint64
    except TypeError:
        raise place.error(
            f"{place.name(position)} is {describe(value)}, which torch has no dtype for.",
            "convert it in __getitem__, as in array.astype(np.float64).",
        ) from None


def _from_sequence(value: Any, place: Place, position: int) -> Exact:
    shape: list[int] = []
    probe = value
    while isinstance(probe, SEQUENCES):
        shape.append(len(probe))
        if len(shape) > MAX_LIST_DIMS:
            raise too_deep(place, position, MAX_LIST_DIMS)
        probe = probe[0] if probe else None

    items = value
    for length in shape[1:]:
        if not all(isinstance(row, SEQUENCES) and len(row) == length for row in items):
            return _from_items(value, place, position)
        items = list(chain.from_iterable(items))
    if not items:
        return torch.empty(shape), None

    types = set(map(type, items))
    if not all(issubclass(t, tuple(_EXACT)) and not issubclass(t, np.generic) for t in types):
        return _from_items(value, place, position)
    widest = next(t for t in (complex, float, bool, int) if _is_widest(t, types))
    try:
        numbers: np.ndarray = np.array(items, _EXACT[widest])
    except OverflowError:
        raise place.error(
            f"{place.name(position)} holds an integer that doesn't fit in 64 bits.",
            "map such ids to smaller ones in __getitem__, or give the field Keep().",
        ) from None
    return torch.from_numpy(numbers).reshape(shape), _python_dtype(widest)


def _is_widest(python_type: type, types: set[type]) -> bool:
    if python_type is bool:  # bool is an int, so it must be alone to count
        return types == {bool}
    return any(issubclass(t, python_type) for t in types)


def _from_items(value: Any, place: Place, position: int) -> Exact:
    """A list whose items are tensors, arrays or a mixture."""
    check_nesting(value, place, position)
    inside = place._replace(name=lambda item: f"item {item} of {place.name(position)}")
    exact = [_exact(item, inside, index) for index, item in enumerate(value)]
    tensors = [tensor for tensor, _ in exact]
    for index, tensor in enumerate(tensors):
        if tensor.shape != tensors[0].shape:
            raise place.misfit(
                f"in {place.name(position)}, item 0 is {list(tensors[0].shape)} but item {index} "
                f"is {list(tensor.shape)}, so the list is not one tensor."
            )
    check_one_scale(tensors, inside)
    wide = promote(tensor.dtype for tensor in tensors)
    stacked = torch.stack([_cast(x, wide, True, inside, i) for i, x in enumerate(tensors)])
    return stacked, _common_dtype(exact)


def _not_numeric(what: str, place: Place, position: int) -> CollateError:
    if what == "None":
        return place.error(
            f"{place.name(position)} is None, where numbers are needed.",
            "in __getitem__, put a number such as float('nan') in its place, or return None for "
            "the whole sample and use Collate(skip_none=True). Keep() keeps the field as a list.",
        )
    text = " Turn text into ids in __getitem__, or batch it as it is with Keep() or Pack(Keep())."
    is_text = what == "a str" or what.startswith("an array of")
    return place.misfit(
        f"{place.name(position)} is {what}, where numbers are needed.{text * is_text}"
    )

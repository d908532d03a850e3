"""Examine a field of numbers: which dims to pad, which dtype to pin, and which samples are odd."""

import torch

from .._core.dtypes import promote
from .._core.shapes import Shape
from ..rules import Keep, Pad, Stack
from ..rules.base import AnyRule
from .diagnosis import list_indices
from .dims import channel_dim, commonest, is_permuted
from .findings import ITEMS, Column, Findings, Path, dotted
from .sketch import Sketch

_TO_RGB = "Decode every image with .convert('RGB')."
_TRAITS = {
    "not finite": "holds NaN or infinity. Replace it, or leave the sample out.",
    "not on the CPU": "is not on the CPU, and a worker can't use CUDA. Return CPU tensors, and "
    "move the batch in the training loop with to_device.",
    "in a graph": "requires grad, so a worker can't send it. detach() it.",
    "all ignored": "is -100 throughout, so a loss has no target there. Was it truncated?",
}


def rule_for_numbers(column: Column, path: Path, found: Findings) -> AnyRule | None:
    for trait, text in _TRAITS.items():
        found.problem(path, (index for index, sketch in column if trait in sketch.traits), text)
    column, dims = _dims_to_pad(column, path, found)
    _note_empty(column, path, found)
    dtype = _dtype_to_pin([sketch for _, sketch in column], bool(dims), path, found)
    found.add_field(column, path)
    if not dims:
        return Stack(dtype) if dtype else None
    if any("sparse" in sketch.traits for _, sketch in column):
        found.note(path, "holds sparse tensors of different shapes, which stay in a list.")
        return Keep()
    if ITEMS not in path:
        found.sizes[dotted(path)] = {
            index: tuple(0 if sketch.shape == (0,) else sketch.shape[dim] for dim in dims)
            for index, sketch in column
        }
    return Pad(dims=dims[0] if len(dims) == 1 else dims, dtype=dtype)


def _shapes(column: Column) -> list[Shape]:
    return [sketch.shape for _, sketch in column if sketch.shape != (0,)]


def _dims_to_pad(column: Column, path: Path, found: Findings) -> tuple[Column, tuple[int, ...]]:
    """The samples whose shapes are sound, and the dims in which those vary."""
    if not _shapes(column):
        return column, (0,)
    # Sorted so that a tie goes to more dims, and to three channels.
    ndim = commonest(sorted(map(len, _shapes(column)), reverse=True))[0]
    shapes = [shape for shape in _shapes(column) if len(shape) == ndim]
    channel, channels = channel_dim(shapes), 0
    if channel is not None:
        channels = commonest(sorted((s[channel] for s in shapes), key=lambda n: n != 3))[0]

    def complaint(sketch: Sketch) -> str | None:
        shape = sketch.shape
        if len(shape) != ndim and not (shape == (0,) and ndim):
            grey = f" Is it grey? {_TO_RGB}" if (len(shape), ndim) == (2, 3) else ""
            return f"has {len(shape)} dim(s), where the others have {ndim}.{grey}"
        if channel is None or shape == (0,) or shape[channel] == channels:
            return None
        if is_permuted(shape, channel, channels):
            return "is a permutation of the others, with its channels at the other end. permute it."
        return (
            f"has {shape[channel]} in dim {channel}, where the others have {channels}. That looks "
            "like channels or features, which must not be padded. "
            + (_TO_RGB if ndim == 3 and channels in (1, 3, 4) else "Convert it.")
        )

    column = found.without_odd(column, path, complaint)
    shapes = _shapes(column)
    dims = tuple(dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1)
    if ndim == 3 and channel is not None and dims and (channels == 3 or len(dims) == 2):
        dims = (1, 2) if channel == 0 else (0, 1)  # an unread image may differ in either
        if channel == 2:
            found.note(
                path,
                "has its channels last. For a conv net, permute them to the front in __getitem__, "
                "and use Pad(dims=(-2, -1)).",
            )
    elif dims and 0 not in dims and shapes[0][0] == 1:
        found.note(
            path,
            "starts with a dim of size 1. Unless that is a channel, squeeze(0) it in __getitem__, "
            "and use Pad().",
        )
    return column, dims or ((0,) if len(shapes) < len(column) else ())


def _note_empty(column: Column, path: Path, found: Findings) -> None:
    empty = sorted({index for index, sketch in column if 0 in sketch.shape})
    if not empty:
        return
    text = f"is empty in sample(s) {list_indices(empty)}; an RNN or attention needs one step."
    shapes = _shapes(column)
    if len(shapes) < len(column) and (not shapes or len(shapes[0]) > 1):
        others = ", ".join(map(str, shapes[0][1:])) if shapes else "4"
        text += (
            " A batch of only such samples can't know their other dims, so return them with "
            f"those, as in reshape(-1, {others})."
        )
    found.note(path, text)


def _dtype_to_pin(
    sketches: list[Sketch], varies: bool, path: Path, found: Findings
) -> torch.dtype | None:
    """The dtype, where leaving it to each batch would give a wrong or a changing one."""
    dtypes = {sketch.dtype for sketch in sketches if sketch.dtype and 0 not in sketch.shape}
    if not dtypes:
        return None
    dtype = promote(dtypes)
    objects = any("objects" in sketch.traits for sketch in sketches)
    is_python = objects or any(sketch.cls in (list, tuple, float) for sketch in sketches)
    if dtype == torch.float64 or (is_python and dtype.is_floating_point):
        if max(sketch.largest for sketch in sketches) >= 2**24:
            found.note(
                path,
                "holds numbers too large for float32 to tell apart, so it stays float64. Scale it "
                "before it meets a float32 layer.",
            )
            return torch.float64
        if dtype == torch.float64:
            found.note(path, "is float64 and layers are float32, so the rule below rounds it.")
            return torch.float32
    changes = len(dtypes) > 1 or any(0 in sketch.shape for sketch in sketches)
    return dtype if changes or objects or (varies and is_python) else None

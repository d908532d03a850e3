"""Examine a field of numbers: which dims to pad, which dtype to pin, and which samples are odd."""

import torch

from ..dtypes import promote
from ..ignoring import words_of
from ..shapes import Shape
from .calls import Call, Path
from .dims import channel_dim, commonest, is_permuted
from .findings import Column, Findings, list_indices
from .sketch import Sketch

_TO_RGB = "Decode every image with .convert('RGB')."


def rule_for_numbers(column: Column, path: Path, found: Findings) -> Call | None:
    column, channel = _without_odd_shapes(column, path, found)
    found.columns[path] = column
    dims = _dims_to_pad(column, channel, path, found)
    _note_empty(column, path, found)
    sketches = [sketch for _, sketch in column]
    dtype = _dtype_to_pin(sketches, bool(dims), path, found) if found.pins_dtypes else None
    pinned = {"dtype": dtype} if dtype else {}
    if not dims:
        return Call("Stack", settings=pinned) if pinned else None
    if any("sparse" in sketch.traits for sketch in sketches):
        found.note(
            path,
            "holds sparse tensors of different shapes, so it stays a list. To batch them, return "
            "indices() and values() as two fields, for Pack(dim=1) and Pack().",
        )
        return Call("Keep")
    where: dict[str, int | Shape] = {}
    if len(dims) > 1:
        where = {"dims": dims}
    elif dims != (0,):
        where = {"dims": dims[0]}
    if dims == (0, 1) and len(_shapes(column)[0]) == 3:
        found.note(
            path, "has its channels last. Conv nets want them first, so the rule moves them."
        )
        where = {"dims": (1, 2), "permute": (2, 0, 1)}
    if any(sketch.dtype == torch.bool for sketch in sketches):
        found.note(
            path,
            "is padded with False. Which value marks padding in it? If True does, as in a "
            "key_padding_mask, give its Pad value=True.",
        )
    rule = Call("Pad", settings=where | pinned)
    found.pads[path] = rule, dims
    return rule


def has_sparse_records(found: Findings) -> bool:
    """Whether the samples are sets of ids, sorted or with a weight each, rather than sequences."""
    for path in found.pads:
        sketches = [sketch for _, sketch in found.columns[path]]
        traits = {trait for sketch in sketches for trait in sketch.traits}
        if "gaps" not in traits or "repeats" in traits:  # positions and masks have no gaps
            continue
        if "unsorted" not in traits or _has_weights(path, found):
            return True
    return False


def _has_weights(ids: Path, found: Findings) -> bool:
    for path in found.pads:
        sketches = [sketch for _, sketch in found.columns[path] if 0 not in sketch.shape]
        are_floats = all(s.dtype and s.dtype.is_floating_point for s in sketches)
        are_flat = all(len(s.shape) == 1 for s in sketches)
        if are_floats and are_flat and found.sizes(path) == found.sizes(ids):
            return True
    return False


def _shapes(column: Column) -> list[Shape]:
    return [sketch.shape for _, sketch in column if sketch.shape != (0,)]


def _without_odd_shapes(column: Column, path: Path, found: Findings) -> tuple[Column, int | None]:
    """The samples whose shapes are sound, and the dim of their channels, if they have one."""
    if not _shapes(column):
        return column, None
    # Sorted so that a tie goes to more dims, and to three channels.
    ndim = commonest(sorted(map(len, _shapes(column)), reverse=True))[0]
    shapes = [shape for shape in _shapes(column) if len(shape) == ndim]
    may_be_image = _may_be_image(column, path)
    channel = channel_dim(shapes) if found.has_channels else None
    channels = 0
    if channel is not None:
        channels = commonest(sorted((s[channel] for s in shapes), key=lambda n: n != 3))[0]

    def complaint(sketch: Sketch) -> str | None:
        shape = sketch.shape
        if len(shape) != ndim and not (shape == (0,) and ndim):
            fix = _fix_for_other_ndim(shape, shapes[0], may_be_image)
            return f"has {len(shape)} dim(s), where the others have {ndim}. {fix}"
        if channel is None or shape == (0,) or shape[channel] == channels:
            return None
        if is_permuted(shape, channel, channels):
            order = (2, 0, 1) if channel == 0 else (1, 2, 0)
            return (
                "has its channels at the other end: its shape and the others' are permutations of "
                f"each other. In __getitem__, permute{order} it. Or does every dim hold a length?"
            )
        is_colour = may_be_image and ndim == 3 and {channels, shape[channel]} & {3, 4}
        fix = _TO_RGB if is_colour and max(channels, shape[channel]) <= 4 else "Convert it."
        return (
            f"has {shape[channel]} in dim {channel}, where the others have {channels}. That looks "
            f"like channels or features, which must not be padded. {fix} Or is that dim a length?"
        )

    return found.without_odd(column, path, complaint), channel


def _may_be_image(column: Column, path: Path) -> bool:
    """A stack of three masks has the shape of a colour image, but not its dtype or name."""
    holds_classes = all(sketch.dtype in (torch.bool, torch.int64) for _, sketch in column)
    return not holds_classes and "mask" not in words_of(path)


def _fix_for_other_ndim(shape: Shape, usual: Shape, may_be_image: bool) -> str:
    short, long = sorted((shape, usual), key=len)
    if may_be_image and (len(short), len(long)) == (2, 3) and {long[0], long[2]} & {3, 4}:
        return f"A grey image has no channel dim. {_TO_RGB}"
    if len(long) == len(short) + 1 and long[0] == 1:
        return "One kind has a stray leading dim of size 1. squeeze(0) it in __getitem__."
    return "Give all the same dims in __getitem__. A bare squeeze() also removes a length of 1."


def _dims_to_pad(column: Column, channel: int | None, path: Path, found: Findings) -> Shape:
    shapes = _shapes(column)
    dims = tuple(dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1)
    if not dims:
        return (0,) if len(shapes) < len(column) else ()
    if len(shapes[0]) == 3 and channel == 0 and shapes[0][0] == 3:
        return 1, 2  # an unread image may differ in either
    if 0 not in dims and shapes[0][0] == 1 and len(dims) == 1:
        found.note(
            path,
            "starts with a dim of size 1. Unless that is a channel, squeeze(0) it in __getitem__, "
            "and the rule needs no dims.",
        )
    elif len(dims) == len(shapes[0]) > 2:
        found.note(path, "varies in every dim. Channels or features must be made equal instead.")
    return dims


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
            found.note(path, "is float64 and layers are float32, so the rule rounds it.")
            return torch.float32
    changes = len(dtypes) > 1 or any(0 in sketch.shape for sketch in sketches)
    return dtype if changes or objects or (varies and is_python) else None

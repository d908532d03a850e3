"""Check that shapes differ only where a rule allows it, and explain why when they don't."""

from collections.abc import Sequence

from torch import Tensor

from .errors import CollateError, Place

Shape = tuple[int, ...]
_COLOUR_CHANNELS = {1, 3, 4}
_TO_RGB = "decode every image in one mode, as in Image.open(path).convert('RGB')."


def align(tensors: list[Tensor], dims: Shape, rule: object, place: Place) -> list[Tensor]:
    """Check that only `dims` differ, and give samples of shape (0,) their batch mates' other dims.

    `rule` is named in errors; None stands for a field with no rule.
    """
    shapes = [tensor.shape for tensor in tensors]
    distinct = set(shapes)
    if dims:
        distinct.discard((0,))  # type: ignore[arg-type]
    if not distinct:
        ndim = max((dim + 1 if dim >= 0 else -dim for dim in dims), default=1)
        return [tensor.reshape([0] * max(ndim, len(dims))) for tensor in tensors]

    first = next(i for i, shape in enumerate(shapes) if shape in distinct)
    reference = shapes[first]
    ndim = len(reference)
    fixed = [dim for dim in range(ndim) if dim not in dims and dim - ndim not in dims]
    odd = {s for s in distinct if len(s) != ndim or any(s[d] != reference[d] for d in fixed)}
    if odd:
        other = next(i for i, shape in enumerate(shapes) if shape in odd)
        raise _mismatch(shapes, first, other, dims, rule, place)
    if ndim - len(fixed) != len(dims):
        raise place.error(
            f"{place.name(first)} has shape {list(reference)}, and {rule!r} names a dim that it "
            "lacks, or one dim twice.",
            "count dims within one sample, without the batch dim. A single number needs no rule.",
        )
    if ndim > 1 and (0,) in shapes:
        empty = [reference[dim] if dim in fixed else 0 for dim in range(ndim)]
        return [t.reshape(empty) if t.shape == (0,) else t for t in tensors]
    return tensors


def _mismatch(
    shapes: Sequence[Shape], first: int, other: int, dims: Shape, rule: object, place: Place
) -> CollateError:
    if rule is None:
        limit = "a field with no rule needs equal shapes"
    elif not dims:
        limit = f"{rule!r} needs equal shapes"
    else:
        named = f"dim {dims[0]}" if len(dims) == 1 else f"dims {dims}"
        limit = f"{rule!r} lets only {named} differ"
    a, b = shapes[first], shapes[other]
    cause, fix = _likely_cause(a, b, [shape for shape in shapes if shape != (0,)], place)
    evidence = f"{place.name(first)} is {list(a)} but {place.name(other)} is {list(b)}"
    return place.error(f"{evidence}, and {limit}.", fix, cause)


def _likely_cause(a: Shape, b: Shape, shapes: Sequence[Shape], place: Place) -> tuple[str, str]:
    """The cause and the fix, for two shapes `a` and `b` among `shapes`."""

    def use(rule: str) -> str:
        return f'Collate({{"{place.dotted}": {rule}}})' if place.path else f"Collate({rule})"

    if (0,) in (a, b) and () not in (a, b):
        return "A sample is empty, so the length varies.", f"{use('Pad()')}, or Pack()."
    if len(a) != len(b):
        return _ndim_cause(*sorted((a, b), key=len))

    ndim = len(a)
    peers = [shape for shape in shapes if len(shape) == ndim]
    varying = tuple(dim for dim in range(ndim) if len({shape[dim] for shape in peers}) > 1)
    if ndim == 3:
        if tuple(a) in ((*b[1:], b[0]), (b[2], *b[:2])) and a[0] != b[0] and a[2] != b[2]:
            return (
                "The shapes are permutations of each other: one image is channels last, "
                "[H, W, C], and the other channels first.",
                "permute(2, 0, 1) the channels-last images in __getitem__.",
            )
        channels_first = 0 not in varying and a[0] in (1, 3) and 1 in varying
        for dim in () if channels_first else (0, 2):
            if a[dim] != b[dim] and {a[dim], b[dim]} <= _COLOUR_CHANNELS:
                return (
                    f"If these are images, one has {a[dim]} and the other {b[dim]} channels "
                    "(grey, RGB or RGBA). Padding the channels would turn grey into red.",
                    f"{_TO_RGB} If they are not, use {use(f'Pad(dims={varying})')}.",
                )
        if 0 in varying and 2 not in varying:
            return (
                f"Every sample ends in {a[2]}, so these look like channels-last images, [H, W, C].",
                "permute(2, 0, 1) in __getitem__, as conv nets need, and use Pad(dims=(-2, -1)). "
                "To keep the layout, use Pad(dims=(0, 1)).",
            )
        if 0 not in varying:
            return (
                "The height or width varies.",
                f"{use('Pad(dims=(-2, -1))')}, or Resize(size).",
            )
    dims = varying[0] if len(varying) == 1 else varying
    if ndim > 1 and all(shape[0] == 1 for shape in peers):
        return (
            f"Every sample starts with a dim of size 1, so the length is in dim {dims}.",
            f"squeeze(0) in __getitem__. If that dim is a channel, use Pad(dims={dims}).",
        )
    if dims == 0:
        return "The length varies.", f"{use('Pad()')}, or Pack() for no padding."
    return f"The samples vary in dim {dims}.", f"{use(f'Pad(dims={dims})')}."


def _ndim_cause(short: Shape, long: Shape) -> tuple[str, str]:
    if len(long) == len(short) + 1 and long[0] == 1:
        return (
            "One has a stray leading dim of size 1.",
            "squeeze(0) it in __getitem__, or unsqueeze(0) the others.",
        )
    if (len(short), len(long)) == (2, 3) and {long[0], long[2]} & _COLOUR_CHANNELS:
        return "If these are images, one is grey, with no channel dim, among RGB ones.", _TO_RGB
    return (
        "They differ in their number of dims, which no padding can mend.",
        "give every sample the same dims in __getitem__ (a bare squeeze() also removes a length "
        "of 1), or use Keep().",
    )

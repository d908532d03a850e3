"""Check that shapes differ only where a rule allows it, and say where they don't."""

from collections.abc import Sequence

from torch import Tensor

from .errors import Misfit, Place

Shape = tuple[int, ...]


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
        raise place.misfit(
            f"{place.name(first)} has shape {list(reference)}, and {rule!r} names a dim that it "
            "lacks, or one dim twice. Dims count within one sample, and a single number has none."
        )
    if ndim > 1 and (0,) in shapes:
        empty = [reference[dim] if dim in fixed else 0 for dim in range(ndim)]
        return [t.reshape(empty) if t.shape == (0,) else t for t in tensors]
    return tensors


def _mismatch(
    shapes: Sequence[Shape], first: int, other: int, dims: Shape, rule: object, place: Place
) -> Misfit:
    if rule is None:
        limit = "a field with no rule needs equal shapes"
    elif not dims:
        limit = f"{rule!r} needs equal shapes"
    else:
        named = f"dim {dims[0]}" if len(dims) == 1 else f"dims {dims}"
        limit = f"{rule!r} lets only {named} differ"
    a, b = shapes[first], shapes[other]
    evidence = f"{place.name(first)} is {list(a)} but {place.name(other)} is {list(b)}"
    return place.misfit(f"{evidence}, and {limit}.")

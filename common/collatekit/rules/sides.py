"""Notice fields that belong together position by position, but are padded on opposite sides."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from .._core.errors import Place
from .._core.nested import Path, leaves_with_paths
from .._core.records import Kept
from ..containers import Packed, Padded


def check_sides(batch: Any, place: Place) -> None:
    """For a plain batch, whose bare tensors no longer say where their padding is."""
    fields = list(_padded_fields(batch, place.path))
    on_left = [(path, x) for path, x in fields if x.side == "left"]
    on_right = [(path, x) for path, x in fields if x._side_is_default]
    for (left_path, left), (right_path, right) in product(on_left, on_right):
        if _are_out_of_line(left, right):
            other = Place(left_path).dotted
            raise Place(right_path).error(
                f'it is padded on the right and "{other}" on the left, though the two have the '
                "same length in every sample.",
                'give this field\'s Pad side="left" too. If the lengths are equal by chance, as '
                'those of a source and its translation may be, give it side="right".',
                cause="The same position in the two would belong to different tokens.",
            )


def _padded_fields(batch: Any, start: Path) -> Iterator[tuple[Path, Padded]]:
    for path, field in leaves_with_paths(batch, start, closed=(Kept,)):
        if isinstance(field, Padded):
            yield path, field
        elif isinstance(field, Packed):
            yield from _padded_fields(field.values, path)


def _are_out_of_line(left: Padded, right: Padded) -> bool:
    for axis, lengths in zip(left._axes, left.sizes.T, strict=True):
        if any(torch.equal(lengths, other) for other in right.sizes.T):
            is_shifted = (lengths > 0) & (lengths < left.data.shape[axis])
            if is_shifted.any():
                return True
    return False

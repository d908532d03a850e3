"""Notice when the default float dtype would merge large values, such as timestamps or ids.

Past 2**24, float32 no longer holds every integer. That is harmless for measurements, which are far
apart at that size, so what counts is how far a value moves compared with the field's spread.
"""

import math
from collections.abc import Iterable

import numpy as np
import torch

from .errors import Place

MOST_OF_SPREAD = 0.01


def exact_up_to(dtype: torch.dtype) -> float:
    """The size up to which `dtype` holds every integer."""
    return 2 / torch.finfo(dtype).eps


def is_small(number: float, dtype: torch.dtype) -> bool:
    """One small number clears its whole field: beside it, any large one makes the spread wide."""
    return abs(number) <= exact_up_to(dtype) / 2


def surely_stay_apart(numbers: np.ndarray, dtype: torch.dtype) -> bool:
    """The quick test, from the range of `numbers` [N] alone. False leaves the question open."""
    if is_small(float(numbers[0]), dtype):
        return True
    finite = numbers[np.isfinite(numbers)]
    if len(finite) == 0:
        return True
    low, high, limit = float(finite.min()), float(finite.max()), exact_up_to(dtype)
    largest = max(-low, high)
    return largest < limit or largest / limit <= MOST_OF_SPREAD * (high - low)


def check_rounding(numbers: Iterable[float], dtype: torch.dtype, place: Place) -> None:
    """The exact test, on all of a field's values as Python numbers."""
    finite = sorted({number for number in numbers if math.isfinite(number)})
    if len(finite) < 2:
        return
    spread, limit = finite[-1] - finite[0], exact_up_to(dtype)
    rounded = torch.tensor([float(x) for x in finite], dtype=torch.float64).to(dtype).tolist()
    for number, result in zip(finite, rounded, strict=True):
        # As an int, so that an id too long even for float64 is compared exactly.
        if abs(number) > limit and abs(int(result) - number) > MOST_OF_SPREAD * spread:
            keep = "give the field's rule dtype=torch.float64, as in Stack(dtype=torch.float64)"
            if any(float(x) != x for x in finite):
                keep = "put an integer such as -1 in place of each float, so that they stay int64"
            raise place.error(
                f"{dtype} would round {number} to {result}, and the values of this batch span "
                f"only {spread:g}.",
                f"{keep}, or subtract an offset in __getitem__. To accept the rounding, pass "
                f"dtype={dtype}.",
                cause="Large values close together, such as timestamps or ids, would merge.",
            )

"""Notice when the default float dtype would merge large values, such as timestamps or ids.

Past 2**24, float32 no longer holds every integer. That is harmless for measurements, which are far
apart at that size, so what counts is how far a value moves compared with the spread of its field.
In rows of [time, value] the small values make that spread wide, so each column also counts alone.
"""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from .errors import Place

MOST_OF_SPREAD = 0.01


def exact_up_to(dtype: torch.dtype) -> float:
    """The size up to which `dtype` holds every integer."""
    return 2 / torch.finfo(dtype).eps


def are_small(numbers: np.ndarray, dtype: torch.dtype) -> bool:
    """The quickest test, which clears ordinary floats."""
    return not np.count_nonzero(np.abs(numbers) >= np.float64(exact_up_to(dtype)))


def tables(samples: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """The field as [rows, columns]: as one column, then by each dim that no sample differs in."""
    yield np.concatenate([sample.reshape(-1, 1) for sample in samples])
    for dim in range(min(sample.ndim for sample in samples)):
        if len({sample.shape[dim] for sample in samples}) == 1:
            width = samples[0].shape[dim]
            yield np.concatenate([x.swapaxes(dim, -1).reshape(-1, width) for x in samples])


def surely_stay_apart(table: np.ndarray, dtype: torch.dtype) -> bool:
    """The quick test, from the range of each column alone. False leaves the question open."""
    limit = exact_up_to(dtype)
    finite = np.isfinite(table)
    low = table.min(0, where=finite, initial=np.inf).astype(np.float64)
    high = table.max(0, where=finite, initial=-np.inf).astype(np.float64)
    largest = np.maximum(-low, high)
    is_wide = largest / limit <= MOST_OF_SPREAD * high - MOST_OF_SPREAD * low
    return bool(((largest < limit) | is_wide).all())


def check_rounding(samples: Sequence[np.ndarray], dtype: torch.dtype, place: Place) -> None:
    """The exact test, on arrays of Python numbers."""
    for table in tables(samples):
        what = "the values" if table.shape[1] == 1 else "the values of its column"
        for column in table.T:
            _check_column(column, what, dtype, place)


def _check_column(numbers: Iterable[float], what: str, dtype: torch.dtype, place: Place) -> None:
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
                f"{dtype} would round {number} to {result}, and {what} span only {spread:g} "
                "in this batch.",
                f"{keep}, or subtract an offset in __getitem__. To accept the rounding, pass "
                f"dtype={dtype}.",
                cause="Large values close together, such as timestamps or ids, would merge.",
            )

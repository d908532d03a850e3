"""Check the sizes and the limits that batches are planned from."""

import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np

from .errors import CollateError
from .grouping import Cost


def as_columns(sizes: Any) -> np.ndarray:
    """[k, N], from one number per sample or k of them."""
    try:
        array = np.asarray(list(sizes) if isinstance(sizes, Iterator) else sizes)
    except ValueError:
        array = np.asarray(None)
    if array.ndim not in (1, 2) or array.dtype.kind not in "iuf" or 0 in array.shape[1:]:
        raise ValueError(
            "sizes must be one number per sample, or one row of k numbers per sample, as in "
            "[len(tokens) for tokens in data] or [image.shape[-2:] for image in data]."
        )
    columns = np.atleast_2d(array.T)
    invalid = ~(np.isfinite(columns) & (columns >= 0)).all(0)
    if invalid.any():
        first = int(invalid.argmax())
        raise ValueError(f"sizes[{first}] is {array[first]}; sizes must be finite and at least 0.")
    return np.array(columns, np.float64 if array.dtype.kind == "f" else np.int64, order="C")


def check_integer(name: str, value: object, minimum: float) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        bound = f" from {minimum} up" if minimum > -math.inf else ""
        raise ValueError(f"{name} must be an integer{bound}, not {value!r}.")


def check_budget(budget: Any) -> None:
    if not (isinstance(budget, numbers.Real) and 0 < float(budget) < math.inf):
        raise ValueError(f"budget must be a positive number, not {budget!r}.")


def over_budget(budget: float | None, sizes: np.ndarray, cost: Cost) -> np.ndarray:
    """[N], True for the samples of `sizes` [k, N] that are over the budget even alone."""
    if budget is None or cost(tuple(sizes.max(1, initial=0).tolist())) <= budget:
        return np.zeros(sizes.shape[1], bool)
    return np.array([cost(size) > budget for size in zip(*sizes.tolist(), strict=True)], bool)


def check_within(budget: float | None, sizes: np.ndarray, cost: Cost = math.prod) -> None:
    over = np.flatnonzero(over_budget(budget, sizes, cost))
    if len(over):
        costs = list(map(cost, sizes.T[over].tolist()))
        others = f" So are {len(over) - 1} more." * (len(over) > 1)
        raise CollateError(
            f"sample {over[0]} has size {costs[0]}, which is over budget={budget}.{others}\n"
            f"Fix: raise the budget to {max(costs)}, or split or shorten such samples yourself."
        )

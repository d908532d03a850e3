"""The record that every reader and the dataset produce, and the checks on its parts."""

import math
from typing import Any

import numpy as np

from examplekit.errors import UserError, shorten

# ((count, span, [ids], entropy, array(weights)), array(target))
Record = tuple[tuple[int, float, list[int], float, np.ndarray], np.ndarray]

FIELDS = "ids", "weights", "target"
MAX_IDS = 1_000_000  # in one record
MAX_NESTING = 32
MAX_MAGNITUDE = 1e30  # so that a record's sum still fits float32


def entropy(weights: np.ndarray) -> float:
    """In nats, of the weights' magnitudes scaled to sum to 1."""
    shares = np.abs(weights) / (np.abs(weights).sum() or 1)
    shares = shares[shares > 0]
    return abs(float((shares * np.log(shares)).sum()))


def make_record(
    place: str, ids: Any, weights: Any, target: Any, scalars: tuple[Any, Any, Any] | None = None
) -> Record:
    """Check the parts of one record. Count, span and entropy are derived if they aren't given."""
    for name, values in (("ids", ids), ("weights", weights)):
        if not isinstance(values, list):
            raise UserError(f"{place}: {name} is {shorten(values)}. It must be a list of numbers.")
    check_size(place, len(ids))
    if len(ids) != len(weights):
        raise UserError(
            f"{place}: {len(ids)} ids but {len(weights)} weights. Give one weight per id."
        )
    ids = [_id(place, value) for value in ids]
    weights = _numbers(place, "weights", weights)
    target = _numbers(place, "target", target if isinstance(target, list) else [target])
    if scalars is None:
        return (len(ids), max(ids, default=0), ids, entropy(weights), weights), target

    _numbers(place, "count, span and entropy", list(scalars))
    if scalars[0] != len(ids):
        raise UserError(
            f"{place}: the count is {scalars[0]}, but {len(ids)} ids follow. Correct one."
        )
    return (len(ids), scalars[1], ids, float(scalars[2]), weights), target


def from_fields(place: str, fields: dict[str, Any]) -> Record:
    """From "ids", and from "weights" and "target" if they are there. A missing weight is 1."""
    ids, weights, target = (fields.get(name) for name in FIELDS)
    if weights is None and isinstance(ids, list):
        weights = [1] * len(ids)
        for name, values in fields.items():
            if name not in FIELDS and _could_be_weights(values, len(ids)):
                raise UserError(
                    f'{place}: there are no "weights", but "{name}" has a number for each id. '
                    'Rename it to "weights", or remove it to give every id a weight of 1.'
                )
    return make_record(place, ids, weights, [] if target is None else target)


def _could_be_weights(values: Any, count: int) -> bool:
    fits = isinstance(values, list) and len(values) == count > 0
    return fits and all(type(value) in (int, float) for value in values)


def check_size(place: str, ids: int) -> None:
    if ids > MAX_IDS:
        raise UserError(
            f"{place}: past the limit of {MAX_IDS:,} ids in a record. Split the record."
        )


def too_deep(place: str) -> UserError:
    return UserError(
        f"{place}: brackets are nested past the limit of {MAX_NESTING}. Check for unclosed ones."
    )


def _id(place: str, value: Any) -> int:
    if type(value) is float and value.is_integer() and abs(value) < 2**53:  # 3.0, as pandas writes
        return int(value)
    if type(value) is not int or not -(2**63) <= value < 2**63:
        raise UserError(
            f"{place}: the id {shorten(value)} isn't a whole number of at most 64 bits. Write ids "
            "as plain integers."
        )
    return value


def _numbers(place: str, name: str, values: list[Any]) -> np.ndarray:
    for value in values:
        if type(value) not in (int, float) or abs(value) > MAX_MAGNITUDE or math.isnan(value):
            raise UserError(
                f"{place}: {shorten(value)} in {name} isn't a finite number within "
                f"±{MAX_MAGNITUDE:g}. Correct it, or remove the record."
            )
    return np.array(values, dtype=np.float64)

"""Set a call of the mixed batch beside the samples' own. Is a reduction made of theirs alone?"""

import numpy as np

from .calls import Call, Trace
from .facts import MAXIMA
from .matching import SAME, as_reals, gaps

TOLERANCE = 1e-7


class Twins:
    """One call as it ran in the mixed batch, and in each reference that got as far."""

    def __init__(
        self, call: Call, references: list[Trace], mixed: Trace, tolerance: float = SAME
    ) -> None:
        self.tolerance = tolerance
        self.is_in_a_loop = len(mixed.at(call.site)) > 1
        self.mixed = mixed.twin_of(call) or mixed.at(call.site)[-1]
        self._mixed_samples = mixed.samples
        self._runs = [(trace, twin) for trace in references if (twin := trace.twin_of(call))]
        self.own = [twin for _, twin in self._runs]
        self.shares = np.array([trace.share for trace, _ in self._runs])

    def has_padding(self) -> bool:
        """Whether the call's input is larger in the batch than the samples' own together."""
        own = [input_size(call) for call in self.own]
        return input_size(self.mixed) > self.shares @ own + 0.5

    def is_packed(self) -> bool:
        own = [input_size(call) / trace.samples for trace, call in self._runs]
        return len(set(own)) > 1 and not self.has_padding()

    def unpadded(self) -> list[Call]:
        """Those of `own` whose sample needs no padding in any input of the call."""
        per_sample = _sizes(self.mixed) / self._mixed_samples
        return [call for trace, call in self._runs if _sizes(call) / trace.samples == per_sample]

    def have_right_inputs(self) -> bool:
        return not any(source.differs(self.tolerance) for own in self.own for source in own.inputs)

    def foreign_inputs(self) -> np.ndarray:
        """The values in the call's input that no sample has by itself."""
        if any("input" not in call.facts for call in (self.mixed, *self.own)):
            return np.array([np.nan])  # too many to keep
        own = np.sort(np.concatenate([call.facts["input"] for call in self.own]))
        batched: np.ndarray = self.mixed.facts["input"]
        return batched[gaps(batched, own) > self.tolerance]

    def foreign_rivals(self) -> np.ndarray:
        """Those of `foreign_inputs` that share a row of a max or a min with a sample's values."""
        rows = self.mixed.facts["rows"]  # [results, rivals]
        own = np.sort(np.concatenate([call.facts["input"] for call in self.own]))
        is_own = gaps(rows.ravel(), own).reshape(rows.shape) <= self.tolerance
        winners = rows.argmax(1) if self.mixed.name in MAXIMA else rows.argmin(1)
        shortest = min(call.facts["rows"].shape[1] for call in self.own)
        is_real = is_own[np.arange(len(rows)), winners] & (is_own.sum(1) >= shortest)
        rivals: np.ndarray = rows[is_real[:, None] & ~is_own]
        return rivals

    def runs_along_the_batch(self) -> bool:
        """For an RNN or an attention. It may, if its number of steps isn't known."""
        return all(call.facts.get("steps") in (None, trace.samples) for trace, call in self._runs)

    def picks_other_values(self) -> bool:
        """Whether its indices, as from a topk, point to other values than without padding."""
        if any(call.facts.get("picked") is None for call in (self.mixed, *self.own)):
            return False
        own = np.concatenate([call.facts["picked"] for call in self.own])
        return bool((gaps(own, self.mixed.facts["picked"]) > self.tolerance).any())

    def are_alike(self) -> bool:
        """Whether every sample gets the same small result, which has no room for padding."""
        first, last = self.own[0].value, self.own[-1].value
        if first is None or last is None or first.shape != last.shape or first.size == 0:
            return False
        if np.allclose(first, first.flat[0]):  # as when it compares copies of a sample
            return False
        has_room = self.mixed.size > self.shares.sum() * first.size + 0.5
        return len(self.own) > 1 and not has_room and _relative_error(first, last) <= self.tolerance

    def gap_of_new_values(self) -> float:
        """How far the batch's values are from those of the first sample."""
        batched, own = self.mixed.value, self.own[0].value
        if batched is None or own is None:
            return 0.0
        return float(gaps(as_reals(batched), np.sort(as_reals(own))).max())

    def add_up(self, fact: str) -> bool:
        values = [call.facts.get(fact) for call in (self.mixed, *self.own)]
        return None not in values and _close(np.array(values[0]), self.shares @ values[1:])

    def padding_cancels_in(self, division: "Twins") -> bool:
        """As in (losses * mask).mean() / mask.mean(), where this call is the first mean."""
        parts = [
            (call.facts.get("numerator"), call.facts.get("divisor"))
            for call in (division.mixed, *division.own)
        ]
        if len(division.own) != len(self.own) or any(None in pair for pair in parts):
            return False
        (numerator, divisor), *own = np.array(parts)
        counts = self.shares * [input_size(call) for call in self.own]
        real_numerator, real_divisor = counts @ own
        return _close(numerator * real_divisor, real_numerator * divisor)

    def error(self) -> float:
        """How far the result is from the nearest sum, mean or extreme of the samples' own."""
        result = self.mixed.value
        values = [_extended(call.value, result) for call in self.own]
        if result is None or any(value is None for value in values):
            return np.inf
        own = np.array(values, dtype=np.float64)  # [references, ...]
        with np.errstate(all="ignore"):
            candidates = [own.max(0), own.min(0), np.sqrt(_weighted(self.shares, own**2))]
            candidates += self.expected(own)
            return min(_relative_error(result, candidate) for candidate in candidates)

    def is_a_sum_or_any_mean(self) -> bool:
        """For a scalar."""
        values = [call.value for call in (self.mixed, *self.own)]
        if any(value is None or value.size != 1 for value in values):
            return False
        result, *own = (value.item() for value in values if value is not None)
        nearest_mean = min(max(result, min(own)), max(own))
        return _close(result, nearest_mean) or _close(result, self.shares @ own)

    def expected(self, own: np.ndarray) -> list[np.ndarray]:
        """The mean over real positions, the mean over samples, and the sum."""
        counts = np.array([call.facts.get("weight", input_size(call)) for call in self.own])
        is_counted = (counts > 0).reshape(-1, *[1] * (own.ndim - 1))  # or its own mean is NaN
        own = np.where(is_counted, own, 0)
        samples = np.array([trace.samples for trace, _ in self._runs])
        return [
            _weighted(self.shares * counts / (self.shares @ counts), own),
            _weighted(self.shares * samples / self._mixed_samples, own),
            _weighted(self.shares, own),
        ]


def input_size(call: Call) -> int:
    """That of the first input that has the samples' values, as opposed to a weight or a mask."""
    learned = [source for source in call.inputs if source.is_learned]
    return (learned or call.inputs or [call])[0].size


def _sizes(call: Call) -> int:
    return sum(source.size for source in call.inputs if source.is_learned) or input_size(call)


def _weighted(weights: np.ndarray, own: np.ndarray) -> np.ndarray:
    return np.tensordot(weights, own, 1)


def _extended(value: np.ndarray | None, like: np.ndarray | None) -> np.ndarray | None:
    """With zeros up to the size of `like`, as for a loss per step that is summed over the batch."""
    if value is None or like is None or value.ndim != like.ndim or value.dtype.kind == "c":
        return None
    margins = [(0, full - own) for own, full in zip(value.shape, like.shape, strict=True)]
    if any(after < 0 for _, after in margins):
        return None
    return np.pad(value, margins) if margins else value


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    gap = np.abs(actual - expected).max(initial=0) / (np.abs(expected).max(initial=0) or 1)
    return float(np.nan_to_num(gap, nan=np.inf))


def _close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return _relative_error(actual, np.asarray(expected)) <= TOLERANCE

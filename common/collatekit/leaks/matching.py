"""Whether values of one run turn up in another, wherever they lie."""

import numpy as np

from .calls import FLOAT32_ROUNDING, Call, Trace

SAME = 1e-9  # relative. In float64, rounding stays a thousand times below it.
SAMPLE_SIZE = 2**14  # of a larger result, this many values are looked for
_MASK_VALUE = 1e4  # anything larger, such as -1e9, says nothing of a tensor's scale


def as_reals(array: np.ndarray) -> np.ndarray:
    """Flat, with a complex number as its two parts."""
    flat = array.ravel()
    return np.concatenate([flat.real, flat.imag]) if array.dtype.kind == "c" else flat


def sampled_positions(shape: tuple[int, ...]) -> np.ndarray:
    """Flat indices into a large result. Half lie near an edge, where a convolution leaks."""
    generator = np.random.default_rng(0)
    indices = generator.integers(shape, size=(SAMPLE_SIZE, len(shape)))
    near_edge = np.array_split(indices[: SAMPLE_SIZE // 2], len(shape))  # views, one for each dim
    for dim, rows in enumerate(near_edge):
        distances = generator.geometric(0.3, len(rows)) - 1
        from_either_end = np.where(generator.random(len(rows)) < 0.5, distances, -1 - distances)
        rows[:, dim] = from_either_end % shape[dim]
    return np.ravel_multi_index(tuple(indices.T), shape)


def gaps(wanted: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """For each wanted value, the distance to the nearest in `ordered`, relative to its size."""
    if len(ordered) == 0 or len(wanted) == 0:
        return np.full(len(wanted), np.inf)
    right = np.searchsorted(ordered, wanted).clip(max=len(ordered) - 1)
    left = (right - 1).clip(min=0)
    sizes = np.abs(wanted)
    ordinary = sizes[sizes < _MASK_VALUE]
    scale = ordinary.mean() if ordinary.any() else 1.0
    with np.errstate(all="ignore"):
        distances = np.fmin(np.abs(ordered[left] - wanted), np.abs(ordered[right] - wanted))
        return np.nan_to_num(distances / (sizes + scale), nan=np.inf, posinf=np.inf)


class Search:
    """Looks for the values of the references in the results of the mixed batch, as they come.

    Any turn at the same site counts, so a loop may run backwards, or over the samples.
    """

    def __init__(self, references: list[Trace]) -> None:
        self._references = references
        self._missing: dict[str, dict[Call, np.ndarray]] = {}  # by site: the gap of each value

    def look_in(self, site: str, values: np.ndarray) -> None:
        if site not in self._missing:
            calls = [call for trace in self._references for call in trace.at(site)]
            self._missing[site] = {
                call: np.full(len(call.sample), np.inf) for call in calls if call.sample is not None
            }
        missing = self._missing[site]
        if not missing:
            return
        ordered = np.sort(as_reals(values))
        for call, before in list(missing.items()):
            assert call.sample is not None
            missing[call] = np.minimum(before, gaps(call.sample, ordered))
            call.gap = float(missing[call].max(initial=0))
            call.missing = float((missing[call] > FLOAT32_ROUNDING).sum() / (len(before) or 1))
            if call.gap <= SAME:
                del missing[call]

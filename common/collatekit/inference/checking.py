"""Run a batch, and check it against those of its samples in which a fault would show."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._core.errors import CollateError
from .._core.nested import data_of
from .calling import Runner
from .comparing import has_floats, rounding_of
from .hidden_leaks import find_owners, mates_can_win, padding_can_win, scores_differ
from .inputs import Batch, Group
from .splitting import Mismatch, split

# Of samples, and of sizes. Labels often agree by chance, and a wrong cut may fit one size.
FIRST_CHECKS = 8


class Checker:
    """One pass over a data set. `alone(index)` is a sample's output, and `collated` its batch."""

    def __init__(
        self, runner: Runner, alone: Callable[[int], Any], collated: Callable[[int], Batch]
    ) -> None:
        self._runner, self._alone, self._collated = runner, alone, collated
        self._rounding = rounding_of(runner.model, runner.device)
        self._checks_owed = FIRST_CHECKS
        self._checked_sizes: set[bytes] = set()
        self._looked_closer_at: set[bool] = set()  # one batch of equal sizes, and one of unequal

    def outputs(self, group: Group, indices: list[int]) -> list[Any]:
        """What each sample gives as a batch of one. Raises `Mismatch` if the batch doesn't."""
        references = self._references(group.sizes, indices)
        try:
            output = self._runner(group.batch)
        except CollateError:
            raise
        except Exception as error:
            reason = f"the model runs on a sample alone, but on a batch it raises {error!r}"
            raise Mismatch(reason) from error

        while True:
            unclear: set[int] = set()
            parts = split(output, references, group.sizes, self._rounding, unclear)
            sample = min(unclear) if unclear else _most_likely_filled(parts)
            if sample is None or sample in references:
                break
            references[sample] = self._alone(indices[sample])

        is_ragged = bool((group.sizes != group.sizes[0]).any())
        if len(references) < len(indices) and is_ragged not in self._looked_closer_at:
            self._looked_closer_at.add(is_ragged)
            self._look_closer(group, indices, references, parts)
        return parts

    def _look_closer(
        self, group: Group, indices: list[int], references: dict[int, Any], parts: list[Any]
    ) -> None:
        inputs = {sample: self._collated(indices[sample]) for sample in references}
        if not has_floats(references) and scores_differ(
            self._runner, group, inputs, self._rounding
        ):
            raise Mismatch("the scores behind a sample's result differ between a batch and alone")
        owners = find_owners(group, inputs)
        if padding_can_win(self._runner, group, owners, references, self._rounding):
            raise Mismatch("padding reaches the results, and can change those of some samples")
        if mates_can_win(self._runner, group, owners, parts, self._rounding):
            raise Mismatch("the values of a sample's batch mates can change its result")

    def _references(self, sizes: np.ndarray, indices: list[int]) -> dict[int, Any]:
        """The outputs alone of the first checks, and of the most padded sample in each dim."""
        ragged = sizes[:, (sizes != sizes[0]).any(0)]
        # The later of equal samples, since what flows along a batch leaves the first one right.
        by_size = np.lexsort([-np.arange(len(sizes)), ragged.sum(1)])
        is_empty = (sizes == 0).any(1)
        filled = by_size[~is_empty[by_size]]
        wanted = [*by_size[: max(self._checks_owed, 1)], *filled[:1]]
        if len(filled):
            wanted += list(filled[ragged[filled].argmin(0)])
        for sample in filled if ragged.size else ():
            size = sizes[sample].tobytes()
            if size not in self._checked_sizes and len(self._checked_sizes) < FIRST_CHECKS:
                self._checked_sizes.add(size)
                wanted.append(sample)

        references = {}
        for sample in dict.fromkeys(map(int, wanted)):
            try:
                references[sample] = self._alone(indices[sample])
            except Exception:
                # Alone, an empty field has no dtype or width, which its batch mates lend it.
                if not (is_empty[sample] and len(filled)):
                    raise
        self._checks_owed -= len(references)
        return references


def _most_likely_filled(parts: list[Any]) -> int | None:
    """The sample whose ids end in the longest run of one value, as after an early end token."""

    def repeats(part: Any) -> int:
        ids = [x for x in data_of(part) if x.dtype == torch.int64]
        same = [(x[..., :-1] == x[..., -1:]) for x in ids if x.dim() > 1 and x.numel()]
        return sum(int(x.flip(-1).cumprod(-1).sum()) for x in same)

    counts = list(map(repeats, parts))
    return int(np.argmax(counts)) if any(counts) else None

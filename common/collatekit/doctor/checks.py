"""What the doctor looks for besides rules: bad values, fields out of step, and padding."""

import dataclasses
import difflib
import itertools
import math
from collections.abc import Mapping

import numpy as np

from .._core.advice.calls import Path, dotted
from .._core.advice.dims import commonest
from .._core.advice.findings import Findings, Problem
from .._core.palettes import PALETTE_FIX
from .._core.records import is_record_on_request
from ..sampler import BucketBatchSampler
from .diagnosis import Field

IN_STEP_SHARE = 0.9  # two fields belong together if their sizes agree in this share of samples
_TRAITS = {
    "not finite": "holds NaN or infinity. Replace it, or leave the sample out.",
    "not on the CPU": "is not on the CPU, and a worker can't use CUDA. Return CPU tensors, and "
    "move the batch in the training loop with to_device.",
    "in a graph": "requires grad, so a worker can't send it. detach() it.",
    "all ignored": "is -100 throughout, so a loss has no target there. Was it truncated?",
}


def check_values(found: Findings) -> None:
    for (path, column), (trait, text) in itertools.product(found.columns.items(), _TRAITS.items()):
        found.problem(path, (index for index, sketch in column if trait in sketch.traits), text)
    for path, column in found.columns.items():
        if any("palette" in sketch.traits for _, sketch in column):
            found.note(path, f"holds palette images: {PALETTE_FIX}.")
    for path, cls in found.records.items():
        is_own_class = dataclasses.is_dataclass(cls) or is_record_on_request(cls)
        if is_own_class and not hasattr(cls, "pin_memory"):
            skipped = "is a class of your own, which pin_memory=True skips silently."
            found.note(path, f"{skipped} Give {cls.__name__} a pin_memory() method.")


def check_optional_fields(found: Findings) -> None:
    """Name the paths under `Maybe` that no sample has. One batch is too few to tell."""
    for path, keys in found.keys.items():
        names = list(map(str, keys))
        for optional in found.optional:
            parent, _, name = optional.rpartition(".")
            is_here = name and parent == dotted(path) and issubclass(found.records[path], Mapping)
            if is_here and name not in names:
                close = difflib.get_close_matches(name, names, n=1)
                fix = f"Did you mean {close[0]!r}?" if close else "Is the path right?"
                text = f'Field "{optional}" has Maybe, but no sample that was read has it. {fix}'
                found.problems.append(Problem(optional, [], text))


def check_in_step(found: Findings) -> None:
    """Name the few samples in which two fields that otherwise have one size don't."""
    sizes = {path: found.sizes(path) for path in found.columns}
    varying = [path for path in sizes if len(set(sizes[path].values())) > 1]
    named: set[int] = set()
    for path, other in itertools.product(reversed(varying), sizes):
        pairs = {i: (own, sizes[other][i]) for i, own in sizes[path].items() if i in sizes[other]}
        odd = [index for index, (a, b) in pairs.items() if a != b]
        if named.issuperset(odd) or len(pairs) - len(odd) < IN_STEP_SHARE * len(pairs):
            continue
        # Two fields that are mostly cut to one length agree by chance, so that length is no proof.
        usual = commonest(list(pairs.values()))[0]
        agreeing = sum(a == b for a, b in pairs.values() if (a, b) != usual)
        if len(odd) <= max(1, agreeing):
            own, theirs = map(list, pairs[odd[0]])
            text = (
                f'differs in size from "{dotted(other)}" ({own} against {theirs} in the first), '
                "though the two agree in the other samples. Cut, pad and tokenise them together."
            )
            found.problem(path, odd, text)
            named.update(odd)


def table_row(found: Findings, path: Path, batch_size: int) -> Field:
    sketches = [sketch for _, sketch in found.columns[path]]
    ranges = []
    for dim in range(max(len(sketch.shape) for sketch in sketches)):
        seen = {sketch.shape[dim] for sketch in sketches if dim < len(sketch.shape)}
        ranges.append(f"{min(seen)}..{max(seen)}" if len(seen) > 1 else str(min(seen)))
    types = "/".join(sorted({sketch.cls.__name__ for sketch in sketches}))
    dtypes = "/".join(sorted({str(s.dtype) for s in sketches if s.dtype and 0 not in s.shape}))
    shape = f"[{', '.join(ranges)}]" if ranges else ""
    odd = sorted({i for p in found.problems if p.field == dotted(path) for i in p.indices})
    row = Field(dotted(path), types, dtypes.replace("torch.", ""), shape, odd)
    if path in found.pads and (by_index := found.sizes(path)):
        sizes = np.array(list(by_index.values()))
        # The sampler groups equal sizes at random.
        row.random_padding = _share_of_padding(sizes, np.ones(len(sizes)), batch_size)
        row.bucketed_padding = _share_of_padding(sizes, sizes, batch_size)
    return row


def _share_of_padding(sizes: np.ndarray, keys: np.ndarray, batch_size: int) -> float:
    """For samples of `sizes` [N, dims], in batches of similar `keys`."""
    batches = BucketBatchSampler(keys, batch_size=batch_size, rank=0, world_size=1)
    padded = sum(len(batch) * math.prod(sizes[batch].max(0).tolist()) for batch in batches)
    if not padded:
        return 0.0
    return 1 - float(sizes.prod(1).sum()) / padded

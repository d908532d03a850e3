"""Find out by trial which plain arguments of a module that runs alone have a row per sample.

With four samples, a plain tensor of [4, 4] fits both of these, and only running the module tells
them apart:

    x + shift[:, None]      each sample needs its own row of `shift`
    x @ weight              each sample needs all of `weight`, which is a *table*

The module is run on a batch that has no padding, where it needs no help. The right candidate is the
one under which a sample alone gets its row of that output.
"""

from typing import Any

import torch
from torch import Tensor

from ..._core.nested import Path, leaves
from ..axes import has_batch
from ..plain_arguments import MOST_CANDIDATES, BatchDims, possible_batch_dims, select_rows, value_at
from ..table import UnsupportedOperation
from ..trials import same_outputs
from .split_call import SplitCall


def find_batch_dims(split: SplitCall) -> BatchDims:
    """The plain arguments to split by sample. One that holds padding is refused."""
    batch_dims = _choose_batch_dims(split)
    padded_sizes = {part.sizes for axis in split.axes for part in axis if part.is_padded}
    for path, dim in batch_dims.items():
        value = value_at(split.call, path)
        if not isinstance(value, Tensor):
            continue
        if any(_holds_padding(value.movedim(dim, 0), sizes) for sizes in padded_sizes):
            raise UnsupportedOperation(
                f"a plain argument ({_describe(value)}) holds padding, which a sample alone "
                "doesn't have. Give it as a Padded. A mask can be left out"
            )
    return batch_dims


def _choose_batch_dims(split: SplitCall) -> BatchDims:
    if not has_batch(*split.axes):
        return {}
    candidates = possible_batch_dims(split.call, split.batch_size)
    if len(candidates) == 1:
        return candidates[0]
    key = ("batch dims of the arguments", *(tuple(dims.items()) for dims in candidates))
    if key in split.learned:
        return split.learned[key]

    chosen = _first_that_matches_a_batch(split, candidates)
    if chosen is None:
        chosen = _first_that_runs(split, candidates)
    # An argument whose rows are all equal passes any trial, so the next batch is tried again.
    undecided = [path for path in chosen if _has_equal_rows(split, chosen, path)]
    if not undecided:
        split.learned[key] = chosen
        return chosen

    # It may be a weight that starts at zero. Split by mistake, that would get a wrong gradient.
    weights = [path for path in undecided if _requires_grad(value_at(split.call, path))]
    with_whole_weights = {path: dim for path, dim in chosen.items() if path not in weights}
    if weights and _first_that_matches_a_batch(split, [with_whole_weights]) is not None:
        return with_whole_weights
    return chosen


def _samples_to_try(split: SplitCall) -> set[int]:
    """The first sample, the last, and the largest, which suits any length in a plain list."""
    return {0, split.batch_size - 1, split.indices_by_size()[-1]}


def _first_that_matches_a_batch(split: SplitCall, candidates: list[BatchDims]) -> BatchDims | None:
    """The candidate that gives a sample what the module gives it in a batch with no padding."""
    batch_outputs = {}
    for index in _samples_to_try(split):
        # The other rows get other values, or a module that reads only `x[0]` would pass.
        shifts = [1] * split.batch_size
        shifts[index] = 0
        outputs = split.trial(split.unpadded_batch_call(index, {}, shifts), in_eval=True)
        if outputs:
            batch_outputs[index] = outputs
    if not batch_outputs:
        return None

    for batch_dims in candidates:
        if all(_matches(split, batch_dims, i, outputs) for i, outputs in batch_outputs.items()):
            return batch_dims
    return None


def _matches(split: SplitCall, batch_dims: BatchDims, index: int, batch_outputs: list[Any]) -> bool:
    """Whether the sample at `index`, run alone, gets its row of each of the batch's outputs."""
    outputs = split.trial(split.sample_call(index, batch_dims), in_eval=True)
    if outputs is None or len(outputs) != len(batch_outputs):
        return False
    matches = []
    for output, batch_output in zip(outputs, batch_outputs, strict=True):
        if isinstance(batch_output, Tensor) and batch_output.dim() > 0:
            matches.append(_is_row_of(output, batch_output, index, split.batch_size))
    return len(matches) > 0 and all(matches)


def _is_row_of(output: Any, batch_output: Tensor, index: int, batch_size: int) -> bool:
    """Whether a sample's output is its part of a batch's, in whichever dim, or all of it."""
    parts = [batch_output]
    for dim, size in enumerate(batch_output.shape):
        if size > 0 and size % batch_size == 0:
            row = batch_output.chunk(batch_size, dim)[index]
            parts += [row, row.squeeze(dim)]
    # Kernels round differently for another batch size, and a deep model adds that up.
    return any(same_outputs(output, part, digits=0.5) for part in parts)


def _first_that_runs(split: SplitCall, candidates: list[BatchDims]) -> BatchDims:
    """For a module that takes no batch. All the candidates that run have to give the same."""
    if len(candidates) > MOST_CANDIDATES:  # so some aren't even listed
        raise _ambiguous(split, candidates)
    running = set()
    for index in _samples_to_try(split):
        results = []
        for number, batch_dims in enumerate(candidates):
            outputs = split.trial(split.sample_call(index, batch_dims), in_eval=True)
            if outputs is not None:
                running.add(number)
                results.append(outputs)
        if not all(same_outputs(results[0], outputs) for outputs in results):
            raise _ambiguous(split, candidates)
    return candidates[min(running, default=0)]  # if none runs, the real call will say why


def _ambiguous(split: SplitCall, candidates: list[BatchDims]) -> UnsupportedOperation:
    paths = dict.fromkeys(path for batch_dims in candidates for path in batch_dims)
    values = ", ".join(_describe(value_at(split.call, path)) for path in paths)
    return UnsupportedOperation(
        f"a plain argument ({values}) could be a table, or have a row for each sample. "
        "Keep a table in an attribute of the module, and give rows as a Padded"
    )


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"a tensor of {list(value.shape)}"
    if isinstance(value, int):
        return repr(value)
    return f"a {type(value).__name__} of {len(value)}"


def _requires_grad(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _has_equal_rows(split: SplitCall, batch_dims: BatchDims, path: Path) -> bool:
    value = value_at(split.call, path)
    if isinstance(value, int):
        return False
    rows = [leaves(select_rows(value, batch_dims, [i], path)) for i in _samples_to_try(split)]
    return all(_is_equal(a, b) for row in rows[1:] for a, b in zip(rows[0], row, strict=False))


def _is_equal(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return not a.is_meta and torch.equal(a, b)
    return repr(a) == repr(b)


def _holds_padding(rows: Tensor, sizes: tuple[int, ...]) -> bool:
    """Whether `rows`, of [B, ...], is padded to these `sizes` in some dim and on either side."""
    if rows.is_meta:
        return False
    for dim in range(1, rows.dim()):
        if rows.shape[dim] < max(sizes):
            continue
        moved = rows.movedim(dim, 1)  # [B, L, ...]
        if _is_right_padded(moved, sizes) or _is_right_padded(moved.flip(1), sizes):
            return True
    return False


def _is_right_padded(rows: Tensor, sizes: tuple[int, ...]) -> bool:
    """Whether each row turns to one constant, just where its sample ends."""
    shortest = sizes.index(min(sizes))
    fill_value = rows[shortest, -1].flatten()[0]
    if rows.is_floating_point() and 0 < fill_value.abs() < 1e4:  # no one pads with that
        return False
    for is_fill, size in zip(rows == fill_value, sizes, strict=True):
        if not is_fill[size:].all() or is_fill[size - 1].all():
            return False
    return True

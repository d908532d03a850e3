"""`predict`: what each sample gives alone, in the dataset's order, however they were batched."""

import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._core.errors import CollateError
from .._core.nested import Path, leaves_with_paths, mapped, output_name
from .._core.restoring import evaluating
from .._core.sizes import as_columns, check_within
from ..batch import Device
from ..micro import MicroBatches
from ..sampler import BucketBatchSampler
from .batch_dims import without_batch_dims
from .calling import Forward, Runner, has_decoder
from .checking import Checker
from .inputs import Batch, Batcher, Group, equal_sizes_together, one_at_a_time, padded_together
from .splitting import Mismatch

Grouping = Callable[[Batcher, list[Any]], list[Group]]


def predict(
    model: nn.Module,
    dataset: Any,
    collate: Callable[[list[Any]], Any],
    *,
    sizes: Any = None,
    batch_size: int | None = None,
    budget: float | None = None,
    forward: Forward | None = None,
    device: Device | None = None,
    num_workers: int = 0,
    progress: bool = False,
) -> list[Any]:
    """Run a model over a dataset in batches, and return what each sample gives alone.

    The model runs in evaluation mode and without gradients, and gets its modes back afterwards.

    Some samples also run alone, among them the first 8 and the most padded one of each batch. If
    a batch gives other values, `predict` warns and starts again without padding. It allows for
    rounding: 1e-4 of a result's largest value in float32, 5e-3 in float32 on CUDA, 1e-2 in
    float16 and 5e-2 in bfloat16. Not every sample is checked, so pass `batch_size=1` for a model
    whose Python code mixes the samples of only some rare batches.

    A sample alone is stripped of the padding that `Pad(size=...)` or `multiple_of` adds. The
    columns that an `attention_mask` hides are cut from the tokenizer's own fields, and from any
    other that proves to have an entry per token. An encoder-decoder's `labels` are cut by their
    own length. Any other fixed width counts as part of the sample. If the model fails without its
    fixed size, each sample is padded to it, and an output that may then hold padding is an error.

    Args:
        model: The module to run. A sample on which it fails alone raises the model's own error.
        dataset: The samples, as anything with `len()` and indexing.
        collate: Any function from a list of samples to a batch.
        sizes: Each sample's size, as [N] or [N, k], so that similar ones share a batch.
        batch_size: The most samples in a batch. It is 32 if there is no `budget` either.
        budget: The most positions in a batch, padding included. It needs `sizes`, and a sample
            over it is an error. To find the batch dim, the smallest sample runs once in a batch
            of two, whatever the budget.
        forward: A function `forward(model, batch)` that calls the model. The default is
            `model(**batch)` for a dict with a key that the model names, and else `model(batch)`.
        device: Where to run. The default is where the model is, and a model that is elsewhere is
            copied there. Every tensor of a batch goes there too, so give `pack_padded_sequence`
            `lengths.cpu()`.
        num_workers: The number of processes that load and collate, as for a DataLoader.
        progress: Whether to print a count of the samples that are done.

    Returns:
        A list in the dataset's order, on the CPU. Each entry is what `forward` returns for a
        batch of that one sample, without the batch dim. A `Padded`, a `Packed`, a `PackedSequence`
        or a list with an entry per sample gives the sample's own part. Tuples, dicts and
        dataclasses keep their form. A transformers output loses its cache and its mean loss. A
        sample that `Collate(skip_none=True)` skips gives None.

    >>> from collatekit import Pad
    >>> double = lambda model, batch: 2 * batch.data
    >>> predict(nn.Identity(), [[1], [2, 3, 4], [5, 6]], Pad(), sizes=[1, 3, 2], forward=double)
    [tensor([2]), tensor([4, 6, 8]), tensor([10, 12])]
    """
    count = len(dataset)
    if batch_size is None and budget is None:
        batch_size = 32
    if sizes is None and budget is not None:
        raise ValueError("predict needs sizes to keep a budget, as in [len(x) for x in dataset].")
    columns = as_columns([0] * count if sizes is None else sizes)
    if columns.shape[1] != count:
        raise ValueError(
            f"sizes has {columns.shape[1]} entries, and needs one per sample: {count}."
        )
    check_within(budget, columns)
    sampler = BucketBatchSampler(
        columns.T, batch_size=batch_size, budget=budget, shuffle=False, rank=0, world_size=1
    )
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, num_workers=num_workers)

    results = _Prediction(Runner(model, forward, device), loader, progress).results()
    return [results[index] for index in range(count)]


def by_index(
    model: nn.Module, loader: Any, forward: Forward | None = None, device: Device | None = None
) -> Iterator[tuple[int, Any]]:
    """Do what `predict` does, for a DataLoader with batches of your own.

    Args:
        model: The module to run.
        loader: A DataLoader. Its dataset, `batch_sampler`, `collate_fn` and `num_workers` are used.
        forward: A function `forward(model, batch)` that calls the model, as for `predict`.
        device: Where to run. The default is where the model is.

    Returns:
        An iterator over pairs of a dataset index and its result, in the sampler's order.
    """
    return iter(_Prediction(Runner(model, forward, device), loader).results().items())


class _Prediction:
    def __init__(self, runner: Runner, loader: Any, progress: bool = False) -> None:
        if isinstance(loader.collate_fn, MicroBatches):
            raise ValueError(
                "predict plans its own batches. Give it the collate inside MicroBatches."
            )
        self._runner, self._loader, self._progress = runner, loader, progress
        self._batcher = Batcher(loader.collate_fn, has_decoder(runner.model))
        self._batches = [list(indices) for indices in loader.batch_sampler]
        self._kept_padding: list[int] = []  # samples on which the model fails without it

    def results(self) -> dict[int, Any]:
        with evaluating(self._runner.model):
            outputs = self._quickest_exact_outputs()
            self._refuse_ragged_padding(outputs)
            results = without_batch_dims(outputs, self._runner, self._collated)
        return {index: results.get(index) for indices in self._batches for index in indices}

    def _quickest_exact_outputs(self) -> dict[int, Any]:
        # A failed check also casts doubt on the batches before it, so each way starts afresh.
        try:
            return self._outputs(padded_together)
        except Mismatch as mismatch:
            reason = str(mismatch)
        try:
            outputs = self._outputs(equal_sizes_together)
            way = "only samples of equal size together"
        except Mismatch as mismatch:
            outputs, reason = self._outputs(one_at_a_time), str(mismatch)
            way = "one sample at a time"
        warnings.warn(
            f"predict ran without padding, {way}, since {reason}. That is exact, but slow.\n"
            "To be quick, forward must return a row for each sample that doesn't depend on the "
            "padding, the batch mates or chance. check_invariance finds where padding gets in, and "
            "masked(model), which wasn't tried here, keeps it out.",
            stacklevel=4,
        )
        return outputs

    def _outputs(self, grouping: Grouping) -> dict[int, Any]:
        """What each sample gives as a batch of one, by index, with the smallest samples first."""
        groups = DataLoader(
            self._loader.dataset,
            batch_sampler=self._batches,
            collate_fn=partial(grouping, self._batcher),
            num_workers=self._loader.num_workers,
            generator=torch.Generator(),  # or it would draw from the user's random numbers
        )
        checker = Checker(self._runner, self._alone, lambda index: self._collated([index]))
        outputs, order = {}, {}
        done, total = 0, sum(map(len, self._batches))
        for chosen, own_groups in zip(self._batches, groups, strict=True):
            for group in own_groups:
                indices = [chosen[position] for position in group.positions]
                if len(indices) == 1:
                    parts = [self._alone(indices[0], group.batch)]
                else:
                    parts = checker.outputs(group, indices)
                for index, part, sizes in zip(indices, parts, group.sizes.tolist(), strict=True):
                    outputs[index] = mapped(part, _with_own_memory)
                    order[index] = 0 in sizes, sum(sizes)  # an empty sample may not run alone
            done += len(chosen)
            if self._progress:
                end = "\n" if done == total else ""
                print(f"\rpredicted {done:,} of {total:,}", end=end, file=sys.stderr, flush=True)
        return {index: outputs[index] for index in sorted(outputs, key=order.__getitem__)}

    def _collated(self, indices: list[int]) -> Batch:
        return self._batcher([self._loader.dataset[index] for index in indices])

    def _alone(self, index: int, batch: Batch | None = None) -> Any:
        output, widths = self._runner.unpadded(batch or self._collated([index]))
        if widths:
            self._kept_padding.append(index)
            for path, shape in _bare_shapes(output).items():
                for size in widths.intersection(shape):
                    evidence = f"{output_name(path)} has the padded size {size}"
                    raise _may_hold_padding(index, evidence)
        return output

    def _refuse_ragged_padding(self, outputs: dict[int, Any]) -> None:
        for index in self._kept_padding[:1]:
            if any(_bare_shapes(x) != _bare_shapes(outputs[index]) for x in outputs.values()):
                raise _may_hold_padding(index, "the size of an output follows that of its input")


def _bare_shapes(output: Any) -> dict[Path, tuple[int, ...]]:
    """The shapes of an output's tensors, but for those that it has listed by sample."""
    found = leaves_with_paths(output, closed=(list,))
    return {path: tuple(x.shape) for path, x in found if isinstance(x, Tensor | np.ndarray)}


def _may_hold_padding(index: int, evidence: str) -> CollateError:
    return CollateError(
        f"predict can't tell which part of sample {index}'s output is padding: the model fails on "
        f"that sample without padding, and {evidence}.\n"
        "Fix: have forward return a list with each sample's own part, as in [row[:n] for row, n in "
        "zip(output, lengths)]. For a Padded input x, x.with_data(output) does that too."
    )


def _with_own_memory(part: Any) -> Any:
    """A view would keep its whole batch alive, and save it too."""
    if isinstance(part, Tensor):
        return part.clone()
    return part.copy() if isinstance(part, np.ndarray) else part

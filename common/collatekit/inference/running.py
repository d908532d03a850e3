"""`predict`: one result per sample, in the dataset's order, however the samples were batched."""

import copy
import inspect
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._core.records import is_from, mapped
from .._core.sizes import as_columns, check_within
from .._core.torch_private import unwrapped
from ..batch import Device, to_device
from ..micro import MicroBatches
from ..sampler import BucketBatchSampler
from .inputs import Batch
from .splitting import Splitter, Unclear

Forward = Callable[[Any, Any], Any]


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
    """Each sample's output, unpadded and on the CPU. It batches by `sizes`, by default 32 at once.

    `forward(model, batch)` calls the model. The default is `model(**batch)` for a dict whose keys
    the model names, and else `model(batch)`.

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

    results = [None] * count
    for done, (index, result) in enumerate(by_index(model, loader, forward, device), 1):
        results[index] = result
        if progress and (done % math.ceil(count / 100) == 0 or done == count):
            end = "\n" * (done == count)
            print(f"\rpredicted {done:,} of {count:,}", end=end, file=sys.stderr, flush=True)
    return results


def by_index(
    model: nn.Module, loader: Any, forward: Forward | None = None, device: Device | None = None
) -> Iterator[tuple[int, Any]]:
    """`predict` for a DataLoader with any `batch_sampler`: each dataset index, and its result."""
    dataset, collate = loader.dataset, loader.collate_fn
    if isinstance(collate, MicroBatches):
        raise ValueError("predict plans its own batches. Give it the collate inside MicroBatches.")
    model, device = _placed(model, device)
    splitter, batches = Splitter(), [list(indices) for indices in loader.batch_sampler]

    def run(batch: Batch) -> Any:
        with evaluating(model):
            output = (forward or _call)(model, to_device(batch.for_model(), device))
        return to_device(_without_totals(output), "cpu")

    def alone(index: int) -> Batch:
        return Batch(collate, [dataset[index]])

    def probe(batch: Batch) -> None:
        splitter.observe(run(batch), batch.readings())

    def split(output: Any, batch: Batch, indices: list[int]) -> list[Any]:
        tried = list[int]()
        while True:
            try:
                return splitter.split(output, len(indices), batch.readings())
            except Unclear as unclear:
                tried.append(index := indices[unclear.sample])
                if tried.count(index) > 2:
                    raise unclear.error from None
                try:
                    probe(alone(index) if tried.count(index) == 1 else alone(index).tight())
                except RuntimeError as error:  # the model needs the fixed size
                    raise unclear.error from error

    collated = DataLoader(
        dataset,
        batch_sampler=batches,
        collate_fn=partial(Batch, collate),
        num_workers=loader.num_workers,
        generator=torch.Generator(),  # or it would draw from the user's random numbers
    )
    for given, batch in zip(batches, collated, strict=True):
        results, indices = dict.fromkeys(given), [given[position] for position in batch.present]
        if indices:
            output = run(batch)
            samples = split(output, batch, indices)
            # If all batches had one width, a strided dim would still pass for a fixed one.
            if given is batches[-1] and len(indices) > 1 and splitter.saw_bare_tensor:
                probe(min(map(alone, indices), key=Batch.elements))
                samples = split(output, batch, indices)
            results |= zip(indices, mapped(samples, _with_own_memory), strict=True)
        yield from results.items()


def _call(model: Any, batch: Any) -> Any:
    names = inspect.signature(unwrapped(model).forward).parameters
    by_name = isinstance(batch, Mapping) and any(key in names for key in batch)
    return model(**batch) if by_name else model(batch)


def _without_totals(output: Any) -> Any:
    """A transformers output, without its cache and its mean loss, which are no one sample's."""
    if not is_from(type(output), "transformers.utils.generic", "ModelOutput"):
        return output
    fields = {name: x for name, x in output.items() if not type(x).__name__.endswith("Cache")}
    if "loss" in fields and fields["loss"].dim() == 0:
        warnings.warn("predict leaves out the loss, which is a batch's mean.", stacklevel=1)
        del fields["loss"]
    return type(output)(**fields)


def _with_own_memory(part: Any) -> Any:
    """A view would keep its whole batch alive, and save it too."""
    return part.clone() if isinstance(part, Tensor) else part


def _placed(model: nn.Module, device: Device | None) -> tuple[nn.Module, torch.device]:
    """The model, or a copy of it if it is wholly on another device than the one asked for."""
    own = [tensor.device for tensor in chain(model.parameters(), model.buffers())]
    if device is None:
        return model, own[0] if own else torch.device("cpu")
    device = torch.empty(0, device=device).device  # "cuda" gets its index
    return model if device in own or not own else copy.deepcopy(model).to(device), device


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        model.train(modes[model])
        for module, mode in modes.items():  # such as a BatchNorm that was frozen by hand
            module.training = mode

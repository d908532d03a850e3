"""Change what transformers' Trainer does, where it has no method for a collator to ask."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .._core.errors import CollateError


@functools.cache
def let_trainer_serve(collator_class: type) -> None:
    """A Trainer whose collator is of this class gives it whole samples. Others stay as they were.

    Trainer drops every field that the model doesn't name, so a collator can't tell that a sample
    had a `completion_mask`, and the model would train on the prompt.
    """
    from transformers import Trainer

    usual = Trainer._get_dataloader

    @functools.wraps(usual)
    def get_dataloader(trainer: Any, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(trainer.data_collator, collator_class):
            return usual(trainer, dataset, *arguments, **options)
        if trainer.args.n_gpu > 1:
            raise data_parallel_error()
        dataset = without_unwanted_mask(dataset, trainer.args)
        with setting(trainer.args, remove_unused_columns=False):
            return usual(trainer, dataset, *arguments, **options)

    Trainer._get_dataloader = get_dataloader


def without_unwanted_mask(dataset: Any, args: Any) -> Any:
    """Asked to learn the prompts too, TRL still leaves their `completion_mask` in the data."""
    learns_prompts = getattr(args, "completion_only_loss", None) is False
    if learns_prompts and "completion_mask" in next(iter(dataset), ()):
        return dataset.remove_columns("completion_mask")
    return dataset


def data_parallel_error() -> CollateError:
    return CollateError(
        "PackedCollator makes one row, which DataParallel can't share out. Trainer uses "
        "DataParallel when one process sees several GPUs.\n"
        "Fix: start the script with torchrun --nproc-per-node gpu, or set CUDA_VISIBLE_DEVICES=0."
    )


@contextmanager
def setting(owner: Any, **values: Any) -> Iterator[None]:
    """Give `owner` these attributes for a while."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)

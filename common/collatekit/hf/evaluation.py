"""Evaluate in uneven batches on several processes, with each sample once and in order."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._core.errors import CollateError
from .._core.nested import mapped
from ..sampler import BucketBatchSampler


class Share(list[list[int]]):
    """This process's batches. It repeats one, if need be, to take as many steps as the others."""

    def __init__(self, sizes: np.ndarray, budget: int, args: Any) -> None:
        self.sizes = sizes
        self.all = list(
            BucketBatchSampler(sizes, budget=budget, cost=sum, shuffle=False, rank=0, world_size=1)
        )
        own = self.all[args.process_index :: args.world_size]
        self.real = len(own)
        super().__init__(own + self.all[-1:] * (len(self.all[:: args.world_size]) - len(own)))


class Evaluation:
    """One pass over a `Share`."""

    def __init__(self, share: Share, accelerator: Any) -> None:
        self.share, self.accelerator, self.steps = share, accelerator, 0
        self.totals = torch.zeros(2, device=accelerator.device)  # of the loss, and of targets

    def count_step(self, loss: Tensor | None, targets: int) -> np.ndarray:
        """Returns the lengths of this step's samples."""
        batch = self.share[self.steps]
        self.steps += 1
        if loss is not None and targets and self.steps <= self.share.real:
            self.totals += targets * torch.stack([loss, torch.ones_like(loss)]).float()
        return self.share.sizes[batch, 0]

    def mean_loss(self) -> float:
        loss, targets = self.accelerator.reduce(self.totals, "sum")
        return (loss / targets).item()

    def gather(self, results: Any) -> Any:
        """All processes' rows, however many each has, but for those of a repeated batch."""

        def gather(x: Any) -> Any:
            if not isinstance(x, Tensor) or self.accelerator.num_processes == 1:
                return x
            own = torch.tensor([len(x) * (self.steps <= self.share.real)], device=x.device)
            counts = self.accelerator.gather(own).tolist()
            rows = self.accelerator.gather(self.accelerator.pad_across_processes(x, dim=0))
            return torch.cat([x[:n] for x, n in zip(rows.chunk(len(counts)), counts, strict=True)])

        return mapped(results, gather)

    def in_order(self, results: Any) -> Any:
        places = np.argsort([index for batch in self.share.all for index in batch])

        def sort(rows: Any) -> Any:
            if rows is not None and len(rows) != len(places):
                raise CollateError(
                    f"TokenBudget can't sort an output of shape {list(rows.shape)} by sample, for "
                    f"{len(places)} samples.\nFix: name it in ignore_keys, or leave it out in "
                    "preprocess_logits_for_metrics. A collator that joins the samples into one row "
                    "must be a PackedCollator."
                )
            return None if rows is None else rows[places]

        return mapped(results, sort)

    def for_metrics(self, seen: Any) -> Any:
        losses, batches = seen.losses, self.share.all
        if losses is not None:  # each batch's mean, a fixed number of times
            losses = losses.reshape(len(batches), -1)[:, 0].repeat(list(map(len, batches)))
        return type(seen)(*self.in_order([seen.predictions, seen.label_ids, seen.inputs, losses]))

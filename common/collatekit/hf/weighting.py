"""Make a Trainer weigh every target equally, though its batches hold different numbers of them.

Trainer takes a mean over each step. Under a budget, a long text shares its step with few others,
and so would weigh more than a short one. Here each step weighs as much as it has targets.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inference.inputs import Batch
from .models import count_targets
from .patching import setting

_SAMPLES_TO_ESTIMATE_FROM = 64


class EqualWeights:
    # The Trainer's own.
    accelerator: Any
    args: Any
    compute_loss: Any
    model: Any

    _mean_targets = 1.0  # in one process's share of an optimizer step
    _step_weight = 1.0  # this step's targets, over that mean

    def _estimate_mean_targets(self, loader: Any, sizes: np.ndarray) -> None:
        """An error here scales all steps alike, so a few samples of all sizes are enough."""
        strata = np.array_split(sizes.sum(1).argsort(kind="stable"), _SAMPLES_TO_ESTIMATE_FROM)
        total = 0
        for indices in filter(len, strata):
            sample = loader.dataset[int(indices[len(indices) // 2])]
            batch = Batch(loader.collate_fn, [sample]).for_model()
            total += len(indices) * count_targets(self.model, batch)
        steps = len(loader) * self.args.world_size / self.args.gradient_accumulation_steps
        self._mean_targets = max(total, 1) / max(steps, self.args.world_size)

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        batches, items = super().get_batch_samples(*arguments, **options)  # type: ignore[misc]
        targets = sum(count_targets(self.model, batch) for batch in batches)
        own = torch.tensor(float(targets), device=self.args.device)
        self._step_weight = self.accelerator.reduce(own, "mean").item() / self._mean_targets or 1.0
        return batches, items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        targets, mean_loss = count_targets(self.model, inputs), self.compute_loss
        if num_items_in_batch is not None:  # a loss that divides by this is then a mean too
            per_gpu = targets // max(self.args.n_gpu, 1)
            num_items_in_batch = torch.full_like(torch.as_tensor(num_items_in_batch), per_gpu or 1)

        def weighted_loss(*arguments: Any, **options: Any) -> Tensor:
            return mean_loss(*arguments, **options) * (targets / self._mean_targets)

        with (
            setting(self, compute_loss=weighted_loss, loss_is_scaled_for_ga=True),
            setting(self.args, average_tokens_across_devices=False),
        ):
            loss = super().training_step(model, inputs, num_items_in_batch)  # type: ignore[misc]
        return loss / self._step_weight  # for the log, which shows the step's mean

    def _clip_grad_norm(self, model: Any) -> Any:
        """A fixed limit would cut the heavy steps down to the light ones again."""
        with setting(self.args, max_grad_norm=self.args.max_grad_norm * self._step_weight):
            return super()._clip_grad_norm(model)  # type: ignore[misc]

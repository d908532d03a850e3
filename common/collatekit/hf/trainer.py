"""`TokenBudget`: batches under a token budget for transformers' Trainer, with results in order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from .._core.errors import CollateError
from .._core.nested import mapped
from .._core.sizes import as_columns, check_within
from ..containers import Packed
from ..packing import PackBatchSampler
from ..sampler import BucketBatchSampler
from .collator import PackedCollator
from .dropped_fields import refuse_dropped_masks, refuse_dropped_optional_fields
from .evaluation import Evaluation, Share
from .models import IGNORE, count_targets, is_causal_lm, outputs_to_ignore, skips_first_label
from .padding_trial import PaddingTrial
from .patching import setting, without_unwanted_mask
from .resuming import SameBatches
from .weighting import EqualWeights

_LOADER_OPTIONS = (
    *("collate_fn", "num_workers", "pin_memory", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class TokenBudget(EqualWeights, SameBatches):
    """Make a Trainer batch by tokens: `class MyTrainer(TokenBudget, Trainer): budget = 4096`.

    `budget` is the most tokens in one process's batch, padding included. It replaces the batch
    sizes and the sampler in training, evaluation and prediction. Override `size_of` if a sample's
    size is not the length of its `input_ids`.

    Every target weighs the same, be it a classifier's sample or a language model's token. For that,
    each step's mean loss and its `max_grad_norm` are scaled by its number of targets. The log shows
    the unscaled mean. DeepSpeed clips by a limit of its own, which undoes the weight of those steps
    that it clips.

    Predictions come in the data set's order, with a row per sample even if they were packed. With
    `batch_eval_metrics`, `compute_metrics` gets the batches in the order in which they run.

    Before the first step, a short sample is run alone and beside a long one, and a model whose
    output or loss differs is refused. Nothing is compared if the collator is random, as for masked
    language models, or if `model(**batch)` doesn't run.

    A checkpoint resumes only with the budget, data, seed and number of processes that it was saved
    with, unless `ignore_data_skip=True` gives up its place in the data.
    """

    budget: int = 4096

    # The Trainer's own.
    compute_metrics: Any
    data_collator: Any
    _signature_columns: Any

    _evaluation: Evaluation | None = None
    _trials: tuple[PaddingTrial, ...] = ()  # of the loaders made since the last step

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        earlier = cls.__mro__[: cls.__mro__.index(TokenBudget)]
        if any(base.__module__ == "transformers.trainer" for base in earlier):
            raise TypeError(f"TokenBudget must come first: class {cls.__name__}(TokenBudget, ...).")

    def size_of(self, sample: Mapping[str, Any]) -> Any:
        """The number of tokens that `sample`, an item of the data set, takes up in a batch.

        For an encoder-decoder it is a pair, the source's and the target's, which the budget adds
        up. Override this if your collator tokenizes the samples or rounds their lengths up.
        """
        name = getattr(self.model, "main_input_name", "input_ids")
        if name not in sample:
            raise CollateError(
                f"TokenBudget finds no {name!r} in a sample with the fields {list(sample)}.\n"
                "Fix: tokenize the data set first, or override size_of(self, sample)."
            )
        size = len(sample[name])
        if name == "input_ids" and size and np.ndim(sample[name][0]):  # as for multiple choice
            size *= max(map(len, sample[name]))
        if getattr(getattr(self.model, "config", None), "is_encoder_decoder", False):
            labels = sample.get("labels", ())
            return size, len(labels) if np.ndim(labels) else 0
        return size

    def train(self, *arguments: Any, **options: Any) -> Any:
        # After evaluate(), Accelerate takes the model for prepared, and wouldn't wrap it in DDP.
        # Each process would then train a model of its own.
        if self.accelerator.distributed_type.startswith("MULTI_"):
            self.model._is_accelerate_prepared = False
        return super().train(*arguments, **options)  # type: ignore[misc]

    def get_train_dataloader(self) -> Any:
        usual = super().get_train_dataloader()  # type: ignore[misc]
        args, sizes = self.args, self._sizes(usual.dataset)
        options = {"budget": self.budget, "rank": args.process_index, "world_size": args.world_size}
        options["seed"] = args.seed if args.data_seed is None else args.data_seed
        sampler: PackBatchSampler | BucketBatchSampler
        if isinstance(self.data_collator, PackedCollator):
            sampler = PackBatchSampler(sizes, **options)
        else:
            sampler = BucketBatchSampler(sizes, cost=sum, **options)
        loader = self._loader(usual, sampler, sizes)
        self._note_plan(sampler, len(sizes), self.budget)
        self._estimate_mean_targets(loader, sizes)
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return self._evaluation_loader(super().get_eval_dataloader(eval_dataset))  # type: ignore[misc]

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return self._evaluation_loader(super().get_test_dataloader(test_dataset))  # type: ignore[misc]

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        loop = super().evaluation_loop  # type: ignore[misc]
        if not isinstance(share := dataloader.batch_sampler, Share):
            return loop(dataloader, *arguments, **options)
        evaluation, compute = Evaluation(share, self.accelerator), self.compute_metrics
        own: dict[str, Any] = {"_evaluation": evaluation, "gather_function": evaluation.gather}
        own["_loss_shifts_labels"] = skips_first_label(self.model)  # Trainer overlooks GPT-2
        if compute and not self.args.batch_eval_metrics:
            own["compute_metrics"] = lambda seen: compute(evaluation.for_metrics(seen))
        if is_causal_lm(self.model) and options.get("ignore_keys", ()) is None:
            options["ignore_keys"] = outputs_to_ignore(self.model)
        # Each process's loss is then the mean of its own batch.
        with setting(self, **own), setting(self.args, average_tokens_across_devices=False):
            output = loop(dataloader, *arguments, **options)
        # Trainer averages the batches' means, though they are over different numbers of targets.
        if (name := f"{options.get('metric_key_prefix', 'eval')}_loss") in output.metrics:
            output.metrics[name] = evaluation.mean_loss()
        ordered = {key: evaluation.in_order(getattr(output, key)) for key in output._fields[:2]}
        return output._replace(**ordered)

    def training_step(self, model: Any, *arguments: Any, **options: Any) -> Any:
        self._run_trials(model)
        return super().training_step(model, *arguments, **options)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        self._run_trials(model)
        targets = count_targets(self.model, inputs)  # before the step, which may take them out
        loss, *results = super().prediction_step(model, inputs, *arguments, **options)  # type: ignore[misc]
        if self._evaluation is None:
            return loss, *results
        lengths = self._evaluation.count_step(loss, targets)
        if isinstance(self.data_collator, PackedCollator):
            results = mapped(results, lambda row: _by_document(row, lengths))
        return loss, *results

    def _get_dataloader(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        usual = super()._get_dataloader(dataset, *arguments, **options)  # type: ignore[misc]
        is_packed = isinstance(self.data_collator, PackedCollator)
        if self.args.remove_unused_columns and not is_packed:
            kept = self._signature_columns
            refuse_dropped_masks(without_unwanted_mask(dataset, self.args), kept)
            refuse_dropped_optional_fields(self.data_collator, dataset, kept)
        return usual

    def _run_trials(self, model: Any) -> None:
        trials, self._trials = self._trials, ()
        for trial in trials:
            with self.accelerator.autocast():
                trial.run(model, self.args.device)

    def _sizes(self, dataset: Any) -> np.ndarray:
        """[N, k]"""
        if isinstance(dataset, IterableDataset):
            raise CollateError(
                "TokenBudget needs every length beforehand, and this data set is a stream.\n"
                "Fix: load it without streaming, or batch it with BucketStream in your own loop."
            )
        sizes = as_columns([self.size_of(dataset[index]) for index in range(len(dataset))])
        check_within(self.budget, sizes, sum)
        return sizes.T

    def _evaluation_loader(self, usual: Any) -> Any:
        if not self.args.eval_do_concat_batches:
            raise ValueError("TokenBudget sorts joined results. Set eval_do_concat_batches=True.")
        share = Share(self._sizes(usual.dataset), self.budget, self.args)
        return self._loader(usual, share, share.sizes)

    def _loader(self, usual: Any, sampler: Any, sizes: np.ndarray) -> Any:
        """The Trainer's usual loader with other batches, which Accelerate doesn't share again."""
        from accelerate.data_loader import prepare_data_loader

        layout = getattr(self.accelerator, "parallelism_config", None)
        if layout is not None and layout.non_data_parallel_size > 1:
            raise ValueError("TokenBudget gives each process its own data: be data-parallel only.")
        options = {name: getattr(usual, name) for name in _LOADER_OPTIONS}
        loader = DataLoader(usual.dataset, batch_sampler=sampler, **options)
        if len(sizes):
            is_packed = isinstance(self.data_collator, PackedCollator)
            self._trials += (PaddingTrial(self.model, loader, sizes, self.budget, is_packed),)
        alone = {"num_processes": 1, "process_index": 0, "dispatch_batches": False}
        return prepare_data_loader(loader, self.args.device, put_on_device=True, **alone)


def _by_document(row: Any, lengths: np.ndarray) -> Any:
    """[1, N, ...] -> [B, L, ...], padded as Trainer pads."""
    if not isinstance(row, Tensor) or row.shape[:2] != (1, lengths.sum()):
        return row
    return Packed(row[0], torch.tensor([0, *lengths.cumsum()])).to_padded(IGNORE).data

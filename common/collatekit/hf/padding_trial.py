"""Try a model on a short sample beside a long one, to see whether the batch changes its result."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor, nn

from .._core.errors import CollateError
from .._core.nested import leaves
from .._core.restoring import evaluating
from ..batch import to_device
from ..inference.calling import has_decoder, uncompiled
from ..inference.comparing import agree, rounding_of
from ..inference.inputs import Batch
from .loss_trial import padding_changes_the_loss, rows_of
from .models import count_targets, transformers_model_in

# Times the rounding that predict allows. A false alarm only slows that down, but stops a Trainer.
_MARGIN = 5
_REPEATS = 8  # since a random collator may leave two short samples alone a few times
_FIX_OF_LABELS = (
    "pad the ids and the labels on the right, and the labels with -100, as in "
    "{'input_ids': Pad(), 'labels': Pad(-100)}. For a collator of transformers', set "
    "tokenizer.padding_side = 'right'. On the left, padding would predict a text's first token. "
    "A loss of your own must leave the padding out."
)


class PaddingTrial:
    """Collated when a loader is made, and run at its first step, when sharded weights work."""

    def __init__(
        self, model: nn.Module, loader: Any, sizes: np.ndarray, budget: int, is_packed: bool
    ) -> None:
        def collated(indices: list[int]) -> Batch:
            samples = [loader.dataset[index] for index in indices]
            return Batch(loader.collate_fn, samples, has_decoder(model))

        # One sample of each length. An empty line has no target, and so no loss to compare.
        lengths, firsts = np.unique(sizes[:, 0], return_index=True)
        by_length = firsts[lengths > 0].tolist() or [0]
        scored = (i for i in by_length if count_targets(model, collated([i]).for_model()))
        self._short = next(scored, by_length[0])
        if is_packed:
            costs = (sizes + sizes[self._short]).sum(1)
        else:
            costs = 2 * np.maximum(sizes, sizes[self._short]).sum(1)
        fitting = np.flatnonzero(costs <= budget)
        mates = [int(fitting[sizes[fitting, 0].argmax()])] if len(fitting) else []

        self._alone = collated([self._short]).tight().for_model()
        self._together = collated([*mates, self._short]).for_model()
        self._rows = rows_of(self._together, len(mates) + 1, self._alone)
        # A collator that hides tokens at random gives nothing to compare.
        again = (collated([*mates, self._short]).for_model() for _ in range(_REPEATS))
        self._is_random = not all(agree(batch, self._together, rounding=0) for batch in again)

    def run(self, model: nn.Module, device: Any) -> None:
        if self._is_random:
            return
        config = getattr(transformers_model_in(model), "config", None)
        rounding = _MARGIN * rounding_of(model, device)

        def run(batch: Mapping[str, Any]) -> Any:
            return model(**to_device(batch, device))

        def logits(batch: Mapping[str, Any]) -> Tensor:
            inputs = dict(batch)
            if not getattr(config, "is_encoder_decoder", False):  # whose decoder reads them
                inputs.pop("labels", None)
            outputs = leaves(run(inputs))
            return next(x for x in outputs if isinstance(x, Tensor) and x.dim()).detach()

        with evaluating(model), uncompiled(model):
            try:
                alone = logits(self._alone)
            except Exception:  # as when only an overridden compute_loss knows how to call it
                return

            def is_right(batch: Mapping[str, Any]) -> bool:
                return _in_a_corner(logits(batch), alone, rounding)

            is_repeatable = is_right(self._alone)
            if is_repeatable and not is_right(self._together):
                raise self._error("output", self._fix(config, is_right))
            # The loss is to blame only in a row that gives the sample's own output.
            rows = [row for row in self._rows if not is_repeatable or _holds(is_right, row)]
            if rows and padding_changes_the_loss(model, run, self._alone, rows, rounding):
                raise self._error("loss", _FIX_OF_LABELS)

    def _error(self, what: str, fix: str) -> CollateError:
        return CollateError(
            f"TokenBudget tried sample {self._short} alone and in a batch, and the model's {what} "
            f"for it differs.\nFix: {fix}"
        )

    def _fix(self, config: Any, is_right: Callable[[Mapping[str, Any]], bool]) -> str:
        pad_id = getattr(config and config.get_text_config(), "pad_token_id", None)
        ids, mask = self._together.get("input_ids"), self._together.get("attention_mask")
        if pad_id is not None and ids is not None and mask is not None and mask.shape == ids.shape:
            repadded = {**self._together, "input_ids": ids.masked_fill(mask == 0, pad_id)}
            if is_right(repadded):
                return (
                    f"pad input_ids with Pad({pad_id}). This model finds its padding by "
                    "config.pad_token_id, whatever the mask says."
                )
        return (
            "see that the batch has an attention_mask, and is padded on the model's side. These "
            "weren't tried: check_invariance finds the layer that reads the padding. If the mask "
            "doesn't stop it, use the plain Trainer with batch sizes of 1."
        )


def _holds(check: Callable[[Mapping[str, Any]], bool], row: Mapping[str, Any]) -> bool:
    try:
        return check(row)
    except Exception:  # as when the mate's row is given the short sample's images
        return False


def _in_a_corner(batched: Tensor, own: Tensor, rounding: float) -> bool:
    """Whether `own` lies in `batched`, at the start or the end of each dim."""
    if own.dim() != batched.dim():  # squeeze() took a dim from the sample alone
        own, batched = own.flatten(), batched.flatten()
    ends = [
        [slice(None)] if size == full else [slice(size), slice(full - size, None)]
        for size, full in zip(own.shape, batched.shape, strict=True)
    ]
    # Logits near 0 are rounded no finer than those near 1.
    return any(agree(batched[corner], own, rounding, floor=1) for corner in product(*ends))

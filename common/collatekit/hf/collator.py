"""`PackedCollator`: documents in one row, for a causal language model that keeps them apart."""

import inspect
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._core.errors import CollateError, Place
from .._core.torch_private import unwrapped
from ..rules import Pack
from .models import (
    IGNORE,
    is_causal_lm,
    longest_packed_document,
    longest_packed_row,
    transformers_model_in,
)
from .packing_trial import why_unfit
from .patching import data_parallel_error, let_trainer_serve

_PACK = Pack(dtype=torch.int64)
LOSS_MASKS = "completion_mask", "assistant_masks"  # TRL's: 0 where there is nothing to learn
_LABELS = "labels", "label_ids", "label"  # as transformers' default collator names them
_NO_MASKS_OF_LOSS = "attention_mask", "special_tokens_mask"
_MADE_HERE = "input_ids", "labels", "attention_mask", "position_ids", "use_cache"
_PAD_INSTEAD = (
    "pad instead. Give each sample labels: its ids, with -100 where there is nothing to learn, as "
    "where a completion_mask is 0. Then use Collate({'input_ids': Pad(), 'labels': Pad(-100)}, "
    "plain=True, masks={'input_ids': 'attention_mask'}). TokenBudget keeps the padding small."
)
_PAD_FOR_ANY_TASK = (
    "pad instead, with Collate({'input_ids': Pad(pad_id)}, plain=True, "
    "masks={'input_ids': 'attention_mask'}), where pad_id is the model's config.pad_token_id. Add "
    "'labels': Pad(-100) if they are sequences. TokenBudget keeps the padding small."
)

Sample = Mapping[str, Any]


class PackedCollator:
    """Join a batch into one row with no padding, for a causal language model's `model(**batch)`.

    Each document gets the logits and the loss that it gets alone.

    `model` is the transformers model that will get the batches, with or without a wrapper such as
    peft's. It is tried on two tiny documents, and refused if it mixes them. If its weights are
    sharded or not loaded yet, its architecture is tried with random weights. It isn't kept.

    A sample is a mapping with these fields, each with one entry per token:

    - `input_ids`, unpadded.
    - `labels`, unshifted, with -100 where there is nothing to learn. They may be named `label_ids`
      or `label`. Without them, every token is a target.
    - `completion_mask` or `assistant_masks`, if any, whose zeros hide labels too.
    - Any other field that the model's `forward` names, such as `token_type_ids`.

    Trainer would drop those two masks, so making a `PackedCollator` patches Trainer to keep all
    fields whenever its `data_collator` is one. If you call it from a collate function of your own,
    set `remove_unused_columns=False`.
    """

    # The defaults are for a stored collator that has none of its own.
    _other_inputs: Sequence[str] = ("token_type_ids",)
    _longest_document = _longest_row = math.inf

    def __new__(cls, *_arguments: Any, **_options: Any) -> "PackedCollator":
        if "transformers" in sys.modules:  # here, so that it holds for an unpickled one too
            let_trainer_serve(PackedCollator)
        return super().__new__(cls)

    def __init__(self, model: Any) -> None:
        if isinstance(model, nn.DataParallel):
            raise data_parallel_error()
        model = unwrapped(model)
        if reason := why_unfit(model, self):
            raise CollateError(
                f"PackedCollator can't pack for this {type(model).__name__}: {reason}.\n"
                f"Fix: {_PAD_INSTEAD if is_causal_lm(model) else _PAD_FOR_ANY_TASK}"
            )
        inner = transformers_model_in(model)
        arguments = inspect.signature(inner.forward).parameters
        self._other_inputs = [name for name in arguments if name not in _MADE_HERE]
        self._longest_document = longest_packed_document(inner.config)
        self._longest_row = longest_packed_row(inner.config)

    def __call__(self, samples: Sequence[Sample]) -> dict[str, Tensor]:
        for position, sample in enumerate(samples):
            _check(sample, position)
        others = {name: _per_token(samples, name) for name in _given(samples, self._other_inputs)}
        for position, sample in enumerate(samples):
            _check_masks(sample, position)
        self._check_lengths([len(sample["input_ids"]) for sample in samples])
        ids = _PACK.collate([sample["input_ids"] for sample in samples], Place(("input_ids",)))
        labels = _PACK.collate([labels_of(sample) for sample in samples], Place(("labels",))).values

        # A first token could only be predicted from the document before it.
        is_target = ids.positions != 0
        for name in _given(samples, LOSS_MASKS):
            is_target &= _per_token(samples, name).bool()
        batch = {
            "input_ids": ids.values[None],
            # transformers takes each 0 for a new document, but only with no mask and no cache.
            "position_ids": ids.positions[None],
            "use_cache": torch.tensor(False),  # a tensor, since loops call .to() on every field
            "labels": labels.masked_fill(~is_target, IGNORE)[None],
        }
        return batch | {name: values[None] for name, values in others.items()}

    def _check_lengths(self, lengths: list[int]) -> None:
        if len(lengths) < 2:
            return
        if max(lengths) > self._longest_document:
            raise CollateError(
                f"PackedCollator can't put a document of {max(lengths)} tokens beside others. Past "
                f"{self._longest_document}, this model rescales the positions of the whole row.\n"
                f"Fix: cut the documents to {self._longest_document} tokens, or give each longer "
                "one a batch of its own."
            )
        if sum(lengths) > self._longest_row:
            raise CollateError(
                f"PackedCollator can't make a row of {sum(lengths)} tokens. Past "
                f"{self._longest_row}, this model scales its attention by the place in the row.\n"
                f"Fix: keep the budget at {self._longest_row} or below, or {_PAD_INSTEAD}"
            )


def labels_of(sample: Sample) -> Any:
    return sample[_name_of_labels(sample)]


def _name_of_labels(sample: Sample) -> str:
    for name in _LABELS:
        # A single `label` is the text's class, which many data sets come with.
        is_class = name == "label" and not np.ndim(sample.get(name, 0))
        if sample.get(name) is not None and not is_class:
            return name
    return "input_ids"


def _given(samples: Sequence[Sample], names: Sequence[str]) -> list[str]:
    return [name for name in names if any(sample.get(name) is not None for sample in samples)]


def _per_token(samples: Sequence[Sample], name: str) -> Tensor:
    for position, sample in enumerate(samples):
        if not _fits_the_ids(sample.get(name), sample):
            raise Place((name,)).error(
                f"sample {position} doesn't have an entry for each of its "
                f"{len(sample['input_ids'])} ids.",
                "give every sample one entry per id, or remove the field. Images can't be packed "
                "into a row, so for those pad instead, with Collate and the rule Maybe(Pack()).",
            )
    return Pack().collate([sample[name] for sample in samples], Place((name,))).values


def _fits_the_ids(field: Any, sample: Sample) -> bool:
    has_length = hasattr(field, "__len__") and getattr(field, "ndim", 1) > 0
    return has_length and len(field) == len(sample["input_ids"])


def _check(sample: Sample, position: int) -> None:
    def error(field: str, evidence: str, fix: str) -> CollateError:
        return Place((field,)).error(f"sample {position} {evidence}.", fix)

    if not isinstance(sample, Mapping) or "input_ids" not in sample:
        raise error("input_ids", "has no such key", "tokenize the samples first.")
    if getattr(sample["input_ids"], "ndim", 1) != 1:
        shape = list(sample["input_ids"].shape)
        raise error("input_ids", f"is {shape}", "tokenize without return_tensors.")
    length = len(sample["input_ids"])
    if not _fits_the_ids(labels_of(sample), sample):
        fix = f"give one label per id, unshifted, and {IGNORE} where there is nothing to learn."
        raise error(
            _name_of_labels(sample), f"doesn't have a label for each of its {length} ids", fix
        )

    fields = {str(name): field for name, field in sample.items() if field is not None}
    if not all(fields.get("attention_mask", ())):
        raise error("attention_mask", "is padded already", "tokenize without padding.")
    if any(given != i for i, given in enumerate(fields.get("position_ids", ()))):
        fix = "give each document a sample of its own, and remove the field."
        raise error("position_ids", "has positions that don't count up from 0", fix)
    if len(fields.get("seq_lengths", ())) > 1:
        fix = "give each document a sample of its own, and remove the field."
        raise error("seq_lengths", "is packed already", fix)
    if "shift_labels" in fields:
        raise error("shift_labels", "has labels that would be ignored", "give labels, unshifted.")


def _check_masks(sample: Sample, position: int) -> None:
    for name in sample.keys() - {*LOSS_MASKS, *_NO_MASKS_OF_LOSS}:
        is_mask = str(name).endswith(("_mask", "_masks")) and sample[name] is not None
        if is_mask and not all(sample[name]):
            raise Place((name,)).error(
                f"sample {position} has a mask that would be ignored.",
                "name it completion_mask if it is 0 where there is nothing to learn, or drop it.",
            )

"""Trainer drops some fields before its collator sees them. Refuse that where it does harm."""

from collections.abc import Collection, Mapping
from typing import Any

from torch.utils.data import IterableDataset

from .._core.errors import CollateError
from ..collate import Collate
from ..rules import Maybe
from .collator import LOSS_MASKS, labels_of
from .models import IGNORE


def refuse_dropped_masks(dataset: Any, kept: Collection[str]) -> None:
    """Without its `completion_mask`, a model would train on the prompt."""
    if isinstance(dataset, IterableDataset):
        return
    for index in range(len(dataset)):
        sample = dataset[index]
        fields = sample if isinstance(sample, Mapping) and "input_ids" in sample else ()
        dropped = [name for name in LOSS_MASKS if name in fields and name not in kept]
        if not dropped:
            return
        for name in dropped:
            pairs = zip(labels_of(sample), sample[name], strict=False)
            if any(label != IGNORE and not is_target for label, is_target in pairs):
                raise CollateError(
                    f"Trainer would drop the {name} of sample {index}, and learn what it hides.\n"
                    f"Fix: give each sample labels that are {IGNORE} where its {name} is 0, and "
                    "its ids elsewhere. If your collator reads the mask, set "
                    "remove_unused_columns=False."
                )


def refuse_dropped_optional_fields(collator: Any, dataset: Any, kept: Collection[str]) -> None:
    """`Maybe` can't tell a dropped field from an absent one, and SFTTrainer drops even images."""
    if not (isinstance(collator, Collate) and isinstance(collator.rules, Mapping)):
        return
    for name in getattr(dataset, "column_names", None) or ():
        if isinstance(collator.rules.get(name), Maybe) and name not in kept:
            raise CollateError(
                f"Trainer would drop the field {name!r}, so the model would never get it.\n"
                "Fix: set remove_unused_columns=False."
            )

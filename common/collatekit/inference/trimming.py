"""Take the spare columns out of a tokenizer's batch, whose fields are bare tensors.

Any field may be as wide as the padded text by chance, and end in zeros, as a one-hot label does.
So neither its width nor its zeros show that it is padded.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor

from .._core.ignoring import IGNORE
from .._core.records import rebuild

# What transformers' tokenizers and feature extractors pad along with the mask.
_PER_TOKEN = (
    *("input_ids", "inputs_embeds", "input_values", "input_features", "position_ids"),
    *("token_type_ids", "special_tokens_mask", "offset_mapping", "global_attention_mask"),
)


def lengths_in(samples: list[Any]) -> dict[Any, int]:
    """The longest that each field is in the samples themselves."""
    lengths: dict[Any, int] = {}
    for sample in samples:
        for name, field in sample.items() if isinstance(sample, Mapping) else ():
            if isinstance(field, list | tuple) or getattr(field, "ndim", 0) > 0:
                lengths[name] = max(len(field), lengths.get(name, 0))
    return lengths


class Trimming:
    """The columns that each field of a batch needs. `lengths` are those of `lengths_in`.

    `doubtful` names the fields that are as wide as the mask, with no sign that they are padded.
    """

    def __init__(self, batch: Any, lengths: Mapping[Any, int], has_decoder: bool) -> None:
        self._batch = batch
        fields = batch.items() if isinstance(batch, Mapping) else ()
        rows = {name: x for name, x in fields if isinstance(x, Tensor) and x.dim() > 1}
        target = {name: x for name, x in rows.items() if str(name).startswith("decoder_")}
        if (target or has_decoder) and "labels" in rows:
            target["labels"] = rows["labels"]
        source = {name: x for name, x in rows.items() if name not in target}

        self._of_target = _target_columns(target)
        mask = source.get("attention_mask")
        self._of_source = columns = _used_columns(mask)
        self._padded: list[Any] = []
        self.doubtful: list[Any] = []
        if mask is None or columns is None:
            return
        as_wide = [name for name, x in source.items() if x.shape[:2] == mask.shape]
        is_hidden = ~mask.bool().any(0)
        is_for_one = len(as_wide) == 2 and not any(name in batch for name in _PER_TOKEN)
        for name in as_wide:
            is_padded = (
                name in ("attention_mask", *_PER_TOKEN)
                or is_for_one  # there is no other field that the mask could be for
                or lengths.get(name) == columns.stop - columns.start  # the collate widened it
                or bool((source[name][:, is_hidden].long() == IGNORE).all())
            )
            (self._padded if is_padded else self.doubtful).append(name)

    def trimmed(self, also: Collection[Any] = (), at_least: int = 1) -> Any:
        """The batch without spare columns, in the doubtful fields named in `also` too."""
        columns = dict(self._of_target)
        if used := self._of_source:
            start = max(min(used.start, used.stop - at_least), 0)
            widened = slice(start, max(used.stop, start + at_least))
            columns |= dict.fromkeys([*self._padded, *also], widened)
        if not columns:
            return self._batch
        cut = {name: self._batch[name][:, own].contiguous() for name, own in columns.items()}
        return rebuild(self._batch, {**self._batch, **cut})


def _used_columns(mask: Tensor | None) -> slice | None:
    """From the first column that a row uses to the last, or None if there is nothing to cut."""
    if mask is None or mask.dim() != 2 or not mask.any():
        return None
    used = mask.any(0).nonzero()
    start, stop = int(used[0]), int(used[-1]) + 1
    return slice(start, stop) if stop - start < mask.shape[1] else None


def _target_columns(target: Mapping[Any, Tensor]) -> dict[Any, slice]:
    """A decoder's fields follow its own mask, or else end with the last label."""
    mask = target.get("decoder_attention_mask")
    if mask is None and "labels" in target:
        is_label = target["labels"].long() != IGNORE
        mask = is_label.flip(1).cumsum(1).flip(1) > 0
    columns = _used_columns(mask)
    if mask is None or columns is None:
        return {}
    return {name: columns for name, x in target.items() if x.shape[:2] == mask.shape}

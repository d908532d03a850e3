"""See whether padding changes a sample's loss, though it leaves the logits as they are."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ..inference.calling import has_decoder
from ..inference.comparing import agree
from .models import IGNORE, count_targets, is_causal_lm

Inputs = Mapping[str, Any]


def padding_changes_the_loss(
    model: nn.Module, run: Callable[[Inputs], Any], alone: Inputs, rows: list[Inputs], limit: float
) -> bool:
    """`rows` are a batch's samples with their padding. One of them is the sample `alone`.

    A single row is compared, and not the batch's loss, in which a long mate would hide the fault.
    """
    # For answer spans, transformers' own softmax is over the padding too, whatever the collator.
    if "start_positions" in alone:
        return False

    def loss(batch: Inputs) -> Any:
        output = run(batch)
        return output.get("loss") if isinstance(output, Mapping) else None

    rows = [row for row in rows if _has_the_same_targets(model, row, alone)]
    if not rows:
        return True
    try:
        own, again, *padded = map(loss, [alone, alone, *rows])
    except Exception:  # as when a field doesn't have a row per sample
        return False
    is_repeatable = agree(again, own, limit, floor=1)
    return is_repeatable and not any(agree(x, own, limit, floor=1) for x in padded)


def rows_of(batch: Inputs, count: int, alone: Inputs) -> list[Inputs]:
    """Each of `count` samples as a batch of one. There are none if they are packed into a row.

    A field with no row per sample, such as the joined patches of images, is taken from `alone`.
    """
    names = [name for name in batch if _has_rows(batch[name], count)]
    names = [name for name in names if _has_rows(alone.get(name), 1)]
    if not names:
        return []
    return [{**alone, **{name: batch[name][i : i + 1] for name in names}} for i in range(count)]


def _has_rows(field: Any, count: int) -> bool:
    return isinstance(field, Tensor) and field.shape[:1] == (count,)


def _has_the_same_targets(model: nn.Module, row: Inputs, alone: Inputs) -> bool:
    """This needs no tolerance. An untrained model in half precision has one loss for any labels."""
    if has_decoder(model) or not (_is_labelled_by_token(row) and _is_labelled_by_token(alone)):
        return count_targets(model, row) == count_targets(model, alone)

    def pairs(batch: Inputs) -> tuple[list[int], list[int]]:
        ids, labels = batch["input_ids"], batch["labels"]
        if is_causal_lm(model):
            ids, labels = ids[..., :-1], labels[..., 1:]
        return ids[labels != IGNORE].tolist(), labels[labels != IGNORE].tolist()

    return pairs(row) == pairs(alone)


def _is_labelled_by_token(batch: Inputs) -> bool:
    ids, labels = batch.get("input_ids"), batch.get("labels")
    return isinstance(ids, Tensor) and isinstance(labels, Tensor) and ids.shape == labels.shape

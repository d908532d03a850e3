"""The same batches made with `collatekit`, and one form of both kinds for the model."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from collatekit import Collate, MicroBatches, Pad, Padded
from examplekit.errors import UserError
from examplekit.loop import View
from seq2seq_translation.model import PAD


def squeeze_and_pad(rows: list[Tensor]) -> Padded:
    return Pad(value=PAD)([row.squeeze(0) for row in rows])  # [1, L] -> [L] -> [B, L]


COLLATE = Collate({"input": squeeze_and_pad, "output": squeeze_and_pad})


def lengths_of(sample: dict[str, Tensor]) -> tuple[int, int]:
    return sample["input"].numel(), sample["output"].numel()


def in_parts(
    collate: Any, sizes: Sequence[Sequence[int]], batch_size: int | None, budget: int | None
) -> MicroBatches:
    """`collate`, for a random batch that is to run in parts of similar length."""
    costs = [source + target for source, target in sizes]
    if budget is None:
        budget = max(max(costs), (batch_size or 1) * sum(costs) // len(costs))
    elif budget < max(costs):
        raise UserError(f"The longest pair has {max(costs)} tokens. Raise --part-budget to that.")
    # Any number of parts will do under torchrun: the gradients are exchanged once a step.
    return MicroBatches(collate, lengths_of, budget=budget, cost=sum, parts="any")


def parts_of(batch: Any) -> list[dict[str, Any]]:
    return batch if isinstance(batch, list) else [batch]


def to_inputs(batch: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The source [S, B], its lengths, the target [T, B] and its lengths."""
    source, target = batch["input"], batch["output"]
    if isinstance(source, Padded):
        return source.data.T, source.lengths, target.data.T, target.lengths
    return source, batch["input_lengths"], target, batch["output_lengths"]  # from collate.py


def view(batch: dict[str, Any]) -> View:
    """For the share of padding, and for batch.png."""
    source, source_lengths, target, target_lengths = to_inputs(batch)
    return {
        "source ids": Padded(source.T, source_lengths[:, None]),
        "target ids": Padded(target.T, target_lengths[:, None]),
    }

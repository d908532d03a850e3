"""The same batches made with `collatekit`, and one form of both kinds for the model."""

from typing import Any

from torch import Tensor

from collatekit import Collate, Pad, Padded
from examplekit.loop import View
from seq2seq_translation.model import PAD


def squeeze_and_pad(rows: list[Tensor]) -> Padded:
    return Pad(value=PAD)([row.squeeze(0) for row in rows])  # [1, L] -> [L] -> [B, L]


COLLATE = Collate({"input": squeeze_and_pad, "output": squeeze_and_pad})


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

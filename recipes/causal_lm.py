"""Causal language models: left padding to generate, and packing to train with no padding at all.

The pad id is also the end token, as in GPT-2, so every mask comes from lengths and none from ids.
The padded batches use transformers' names, and go straight into its `model(**batch)`. For
`generate`, pass only `input_ids` and `attention_mask`.

Left padding needs a model that obeys `attention_mask` and takes `position_ids` that start at 0.
RWKV, xLSTM, RecurrentGemma and the decoders of the BART and RoBERTa families don't. To train those,
pad on the right, where no earlier token can see it.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from collatekit import Pack, Pad

WORDS, END, IGNORE = 20, 2, -100
Batch = dict[str, Tensor]


def make_samples() -> list[Any]:
    """Synthetic samples {"input_ids": [..., END]}."""
    return [{"input_ids": [*torch.randint(3, WORDS, (n,)).tolist(), END]} for n in (5, 1, 3)]


def plain_collate(samples: list[Any], pad_id: int = END) -> Batch:
    rows = [torch.tensor(sample["input_ids"]) for sample in samples]
    ids = pad_sequence(rows, batch_first=True, padding_value=pad_id, padding_side="left")
    real = pad_sequence([torch.ones_like(row).bool() for row in rows], True, padding_side="left")
    labels = pad_sequence(_labels(samples), True, padding_side="left")
    return _left_padded(ids, real, labels)


def kit_collate(samples: list[Any], pad_id: int = END) -> Batch:
    ids = Pad(pad_id, side="left")([sample["input_ids"] for sample in samples])
    return _left_padded(ids.data, ids.mask, Pad(IGNORE, side="left")(_labels(samples)).data)


def _labels(samples: list[Any]) -> list[Tensor]:
    """A sample's own, as where -100 hides a prompt, and else its ids."""
    rows = [torch.as_tensor(sample.get("labels", sample["input_ids"])) for sample in samples]
    for index, (row, sample) in enumerate(zip(rows, samples, strict=True)):
        if len(row) != len(sample["input_ids"]):
            raise ValueError(
                f"Sample {index} needs one label per id, unshifted, and has {len(row)}."
            )
    return rows


def _left_padded(ids: Tensor, real: Tensor, labels: Tensor) -> Batch:
    """On the left, so that every row's next token follows its last column."""
    positions = (real.cumsum(1) - 1).clamp(min=0)  # else the padding shifts them
    # Position 0 is the padding and each first token, which only padding could predict.
    labels = labels.masked_fill(positions == 0, IGNORE)
    return {
        "input_ids": ids,
        "attention_mask": real.long(),
        "position_ids": positions,
        "labels": labels,
    }


def packed_collate(samples: list[Any]) -> Batch:
    """All documents in one row. A block-diagonal mask keeps each from seeing the others.

    It is for the model below, and its names don't fit those of transformers on purpose. There, the
    mask would replace a sliding window, and wouldn't stop a convolution. For those models, use
    `collatekit.hf.PackedCollator`, which tries the model first.
    """
    ids = Pack()([sample["input_ids"] for sample in samples])
    visible = (ids.batch_index[:, None] == ids.batch_index).tril()  # [N, N]
    return {
        "packed_ids": ids.values[None],
        "visible": visible[None, None],
        "position_ids": ids.positions[None],
        "labels": torch.cat(_labels(samples)).masked_fill(ids.positions == 0, IGNORE)[None],
    }


class Model(nn.Module):
    def __init__(self, size: int = 16) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, size), nn.Embedding(64, size)
        self.attend, self.output = nn.Linear(size, 3 * size), nn.Linear(size, WORDS)

    def logits(self, batch: Batch) -> Tensor:
        if "packed_ids" in batch:
            ids, mask = batch["packed_ids"], batch["visible"]
        else:  # causal, and never the padding
            ids, real = batch["input_ids"], batch["attention_mask"].bool()
            mask = real[:, None, None].expand(-1, 1, ids.shape[1], -1).tril()  # [B, 1, L, L]
        x = self.words(ids) + self.positions(batch["position_ids"])  # [B, L, D]
        query, key, value = self.attend(x)[:, None].chunk(3, dim=-1)
        return self.output(x + F.scaled_dot_product_attention(query, key, value, mask)[:, 0])

    def forward(self, batch: Batch) -> Tensor:
        """Each row's loss, summed over its targets. Labels are unshifted, so the shift is here."""
        logits, targets = self.logits(batch)[:, :-1], batch["labels"][:, 1:]
        return F.cross_entropy(logits.mT, targets, reduction="none").sum(1)

    @torch.no_grad()
    def generate(self, prompts: list[Any], steps: int) -> list[list[int]]:
        rows = [list(prompt["input_ids"]) for prompt in prompts]
        for _ in range(steps):
            logits = self.logits(kit_collate([{"input_ids": row} for row in rows]))
            for row, word in zip(rows, logits[:, -1].argmax(1).tolist(), strict=True):
                row.append(word)
        return rows


def main() -> None:
    model, samples = Model(), make_samples()
    for collate in (kit_collate, packed_collate):
        batch = collate(samples)
        loss = model(batch).sum() / (batch["labels"] != IGNORE).sum()
        print(f"{collate.__name__}: positions {batch['position_ids'].tolist()}, loss {loss:.3f}")
    print("generated:", model.generate(samples, steps=3))


if __name__ == "__main__":
    main()

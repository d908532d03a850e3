"""A small training script for each of a few pretrained models, on synthetic data.

    collatekit doctor -- benchmarks/doctor_scripts.py wav2vec2

Each passes the model the mask that it takes. `doctor_models` runs the doctor on them all.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

Batch = dict[str, Tensor]


def text() -> Tensor:
    return torch.randint(1000, 9000, (int(torch.randint(5, 25, ())),))


def sound() -> Tensor:
    return torch.randn(int(torch.randint(16_000, 32_000, ())))  # 1 to 2 seconds


def image() -> Tensor:
    return torch.randn(3, *torch.randint(64, 160, (2,)).tolist())


def with_mask(samples: list[Tensor], side: str = "right") -> Batch:
    ones = [torch.ones(len(sample), dtype=torch.long) for sample in samples]
    return {
        "input_ids": pad_sequence(samples, batch_first=True, padding_side=side),
        "attention_mask": pad_sequence(ones, batch_first=True, padding_side=side),
    }


def with_labels(samples: list[Tensor]) -> Batch:
    labels = pad_sequence(samples, batch_first=True, padding_value=-100)
    return with_mask(samples) | {"labels": labels}


def on_the_left(samples: list[Tensor]) -> Batch:
    batch = with_mask(samples, "left")
    # The first token has no label either, since it would be predicted from the padding.
    is_predicted = batch["attention_mask"].cumsum(1) > 1
    return batch | {"labels": batch["input_ids"].masked_fill(~is_predicted, -100)}


def with_positions(samples: list[Tensor]) -> Batch:
    batch = on_the_left(samples)
    return batch | {"position_ids": (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)}


def with_transcripts(samples: list[Tensor]) -> Batch:
    batch = with_mask(samples)
    batch["input_values"] = batch.pop("input_ids")
    return batch | {"labels": torch.tensor([[5, 6, 7]] * len(samples))}


def with_pixel_mask(samples: list[Tensor]) -> Batch:
    height, width = (max(sample.shape[dim] for sample in samples) for dim in (1, 2))

    def pad(x: Tensor) -> Tensor:
        return F.pad(x, (0, width - x.shape[-1], 0, height - x.shape[-2]))

    return {
        "pixel_values": torch.stack([pad(sample) for sample in samples]),
        "pixel_mask": torch.stack([pad(torch.ones_like(sample[0])).long() for sample in samples]),
    }


def own_loss(output: Any, batch: Batch) -> Any:
    return output.loss


def loss_on_mean(output: Any, batch: Batch) -> Any:
    mask = batch["attention_mask"][..., None]
    embeddings = (output.last_hidden_state * mask).sum(1) / mask.sum(1)
    return F.mse_loss(embeddings, torch.zeros_like(embeddings))


def loss_on_classes(output: Any, batch: Batch) -> Any:
    logits = output.logits.flatten(0, 1)  # [B * queries, classes]
    return F.cross_entropy(logits, torch.zeros(len(logits), dtype=torch.long))


@dataclass
class Setup:
    model: str
    auto_class: str
    batching: str  # in words, for the table
    sample: Callable[[], Tensor]
    collate: Callable[[list[Tensor]], Batch]
    loss: Callable[[Any, Batch], Any] = own_loss


RIGHT, LEFT = "padded on the right, with a mask", "padded on the left, with a mask"
gpt2 = partial(Setup, "distilbert/distilgpt2", "AutoModelForCausalLM")
smollm = partial(Setup, "HuggingFaceTB/SmolLM2-135M-Instruct", "AutoModelForCausalLM")
SETUPS = {
    "minilm": Setup(
        "sentence-transformers/all-MiniLM-L6-v2", "AutoModel", RIGHT, text, with_mask, loss_on_mean
    ),
    "t5": Setup("google-t5/t5-small", "AutoModelForSeq2SeqLM", RIGHT, text, with_labels),
    "smollm": smollm(LEFT, text, on_the_left),
    "gpt2": gpt2(LEFT, text, on_the_left),
    "gpt2-positions": gpt2(f"{LEFT} and `position_ids`", text, with_positions),
    "wav2vec2": Setup(
        "facebook/wav2vec2-base-960h", "AutoModelForCTC", RIGHT, sound, with_transcripts
    ),
    "detr": Setup(
        "facebook/detr-resnet-50",
        "AutoModelForObjectDetection",
        "padded below and on the right, with a `pixel_mask`",
        image,
        with_pixel_mask,
        loss_on_classes,
    ),
}


def train(setup: Setup) -> None:
    torch.manual_seed(0)
    samples: Any = [setup.sample() for _ in range(16)]
    model = getattr(transformers, setup.auto_class).from_pretrained(setup.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    model.train()
    for batch in DataLoader(samples, batch_size=4, shuffle=True, collate_fn=setup.collate):
        loss = setup.loss(model(**batch), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


if __name__ == "__main__":
    train(SETUPS[sys.argv[1]])

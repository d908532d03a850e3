"""Sentences of different lengths, from the samples to the proof. It needs only torch.

B sentences, S source steps, T target steps, V words.
"""

import itertools
import random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

# Synthetic pairs from a model-written phrase book: one choice from each line.
WHO = {"": "", "tell mum to": "mummy ko bolo", "ask ravi to": "ravi se kaho", "please": "zara"}
VERB = {"buy": "kharido", "bring": "le aao", "order": "order karo", "find": "dhoondo"}
WHAT = {"milk": "doodh", "rice": "chawal", "hot tea": "garam chai", "a new pen": "ek naya pen"}
WHEN = {"": "", "today": "aaj", "tomorrow": "kal", "next week": "agle hafte", "now": "abhi"}
PAIRS = [
    (f"{who} {verb} {what} {when}", f"<s> {WHO[who]} {WHEN[when]} {WHAT[what]} {VERB[verb]} </s>")
    for who, verb, what, when in itertools.product(WHO, VERB, WHAT, WHEN)
]
WORDS = ["<pad>", *sorted({word for pair in PAIRS for text in pair for word in text.split()})]
PAD = 0


def encode(text: str) -> Tensor:
    return torch.tensor([[WORDS.index(word) for word in text.split()]])  # [1, L], as tokenizers do


class Collater:
    """Batch samples {"input": [1, L], "output": [1, L']}, time-major.

    A class, not a closure, so that DataLoader workers can pickle it.
    """

    def __init__(self, pad_index: int) -> None:
        self.pad_index = pad_index

    def __call__(self, samples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        batch = {}
        for key in ("input", "output"):
            # pad_sequence pads dim 0, so the length must come first. A bare squeeze() would also
            # remove the length of a one-token sentence.
            sequences = [sample[key].squeeze(0) for sample in samples]  # [1, L] -> [L]
            batch[key] = pad_sequence(sequences, batch_first=False, padding_value=self.pad_index)
            batch[f"{key}_lengths"] = torch.tensor([len(sequence) for sequence in sequences])
        return batch  # tokens [L, B], lengths [B]


class Translator(nn.Module):
    def __init__(self, size: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(len(WORDS), size)
        self.encoder = nn.LSTM(size, size)
        self.decoder = nn.LSTM(size, size)
        self.output = nn.Linear(size, len(WORDS))

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        """Logits [T - 1, B, V] for each next word of the output, given the words before it."""
        source, lengths = self.embedding(batch["input"]), batch["input_lengths"].cpu()
        # Packed, or the encoder would run on through the padding and return a state from there.
        _, state = self.encoder(pack_padded_sequence(source, lengths, enforce_sorted=False))
        # No packing here: the decoder reads left to right, so padding comes after all that is real.
        outputs, _ = self.decoder(self.embedding(batch["output"][:-1]), state)
        return self.output(outputs)


def main() -> None:
    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    pairs = random.Random(0).sample(PAIRS, len(PAIRS))
    samples: Any = [{"input": encode(source), "output": encode(target)} for source, target in pairs]
    train, test, collate = samples[50:], samples[:50], Collater(pad_index=PAD)
    model = Translator().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)

    for epoch in range(1, 11):
        for batch in DataLoader(train, batch_size=16, shuffle=True, collate_fn=collate):
            batch = {key: value.to(device) for key, value in batch.items()}
            logits, targets = model(batch).flatten(0, 1), batch["output"][1:].flatten()
            loss = F.cross_entropy(logits, targets, ignore_index=PAD)  # padding is no target
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")

    model.cpu().eval().requires_grad_(False)
    batch = collate(test)
    logits, targets = model(batch), batch["output"][1:]
    real = targets != PAD
    accuracy = (logits.argmax(2) == targets)[real].float().mean()
    commonest = targets[real].bincount().max() / real.sum()
    print(f"held-out next-word accuracy: {accuracy:.2f}, baseline (the commonest): {commonest:.2f}")

    # The proof. Give the encoder `source` unpacked, and it fails.
    for index, sample in enumerate(test):
        alone = model(collate([sample]))[:, 0]
        torch.testing.assert_close(alone, logits[: len(alone), index], atol=1e-4, rtol=0)
    print("Each sentence gives the same result alone and in a batch.")


if __name__ == "__main__":
    main()

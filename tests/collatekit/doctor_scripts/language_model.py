"""Predict the next token of synthetic texts, which are padded on the left."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

WORDS, WIDTH = 40, 16


def collate(texts):
    def pad(rows, value):
        return pad_sequence([row.flip(0) for row in rows], True, value).flip(1)

    return {
        "tokens": pad([text[:-1] for text in texts], 0),
        "labels": pad([text[1:] for text in texts], -100),
    }


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(64, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens):
        mask = tokens != 0  # [B, L]
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        x = self.words(tokens) + self.positions(positions)
        query, key, value = self.qkv(x).chunk(3, 2)
        causal = torch.ones(x.size(1), x.size(1), dtype=torch.bool).tril()
        scores = query @ key.mT / WIDTH**0.5
        scores = scores.masked_fill(~(causal & mask[:, None]), torch.finfo(scores.dtype).min)
        weights = scores.softmax(2)
        return self.out(x + weights @ value)


texts = [torch.randint(1, WORDS, (length,)) for length in [*range(4, 20)] * 2]
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters())
for batch in DataLoader(texts, 4, shuffle=True, collate_fn=collate):
    logits = model(batch["tokens"])
    loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

"""Predict the next token of synthetic documents, which are packed into one row."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

WORDS, WIDTH = 40, 16


def collate(texts):
    tokens = torch.cat([text[:-1] for text in texts])
    labels = torch.cat([text[1:] for text in texts])
    positions = torch.cat([torch.arange(len(text) - 1) for text in texts])
    return tokens, positions, labels


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(128, WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WORDS)

    def forward(self, tokens, positions):
        x = self.words(tokens) + self.positions(positions)  # [N, D]
        document = (positions == 0).cumsum(0)
        allowed = (document[:, None] == document).tril()
        query, key, value = self.qkv(x)[None].chunk(3, 2)
        attended = F.scaled_dot_product_attention(query, key, value, attn_mask=allowed)
        return self.out(x + attended[0])


texts = [torch.randint(WORDS, (length,)) for length in [*range(4, 20)] * 2]
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters())
for tokens, positions, labels in DataLoader(texts, 4, shuffle=True, collate_fn=collate):
    F.cross_entropy(model(tokens, positions), labels).backward()
    optimizer.step()
    optimizer.zero_grad()

"""Translate synthetic sentences: two models, a decoder called step by step, and `next()`."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

PAD, START, WORDS, WIDTH = 0, 1, 40, 12


def sentence(length):
    return torch.randint(2, WORDS, (length,))


def collate(pairs):
    pairs.sort(key=lambda pair: len(pair[0]), reverse=True)
    sources, targets = zip(*pairs, strict=True)
    return pad_sequence(sources), pad_sequence(targets)  # [S, B] and [T, B]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH, padding_idx=PAD)
        self.gru = nn.GRU(WIDTH, WIDTH)

    def forward(self, source):
        embedded = self.embedding(source)
        packed, state = self.gru(pack_padded_sequence(embedded, (source != PAD).sum(0)))
        memory, _ = pad_packed_sequence(packed)
        return memory, state[0]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.cell = nn.GRUCell(2 * WIDTH, WIDTH)
        self.out = nn.Linear(WIDTH, WORDS)

    def forward(self, word, state, memory, mask):
        scores = (memory * state).sum(2)  # [S, B]
        weights = scores.masked_fill(~mask, -torch.inf).softmax(0)
        context = (weights[..., None] * memory).sum(0)
        state = self.cell(torch.cat([self.embedding(word), context], 1), state)
        return self.out(state), state


pairs = [(sentence(length), sentence(length + 1)) for length in [*range(2, 12)] * 4]
batches = iter(DataLoader(pairs, 4, shuffle=True, collate_fn=collate))
encoder, decoder = Encoder(), Decoder()
optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (encoder, decoder)]
while batch := next(batches, None):
    source, target = batch
    memory, state = encoder(source)
    word, total = torch.full_like(target[0], START), 0
    for expected in target:
        logits, state = decoder(word, state, memory, source != PAD)
        total += F.cross_entropy(logits, expected, ignore_index=PAD, reduction="sum")
        word = expected if random.random() < 0.9 else logits.argmax(1)
    loss = total / (target != PAD).sum()
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()

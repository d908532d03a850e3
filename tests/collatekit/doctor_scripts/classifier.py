"""Classify synthetic texts with a convolution, two RNNs and attention, in a plain `for` loop."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader, Dataset

PAD, WORDS, WIDTH, CLASSES, BATCH_SIZE = 0, 50, 16, 3, 8


class Texts(Dataset):
    def __len__(self):
        return 48

    def __getitem__(self, index):
        words = random.Random(index).choices(range(2, WORDS), k=3 + index % 17)
        return torch.tensor(words), index % CLASSES


def collate(samples):
    texts, labels = zip(*samples, strict=True)
    tokens = pad_sequence(texts, batch_first=True, padding_value=PAD)
    return tokens, torch.tensor(labels)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.conv = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.norm = nn.LayerNorm(WIDTH)
        self.lstm = nn.LSTM(WIDTH, WIDTH // 2, 2, dropout=0.2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.attention = nn.MultiheadAttention(WIDTH, 2, dropout=0.1, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(3 * WIDTH, CLASSES))

    def forward(self, tokens):
        mask = tokens != PAD  # [B, L]
        real, lengths = mask[..., None], mask.sum(1)
        x = self.embedding(tokens) * real  # [B, L, D]
        x = self.conv(x.mT).mT
        x = self.norm(x)
        x = self.both_ways(x, lengths)
        x, _ = self.gru(x)
        x = x + self.attention(x, x, x, key_padding_mask=~mask)[0]
        mean = (x * real).sum(1) / lengths[:, None]
        peak = x.masked_fill(~real, -torch.inf).amax(1)
        last = x[torch.arange(len(x)), lengths - 1]
        return self.head(torch.cat([mean, peak, last], 1))

    def both_ways(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        packed, _ = self.lstm(packed)
        return pad_packed_sequence(packed, batch_first=True, total_length=x.size(1))[0]


torch.manual_seed(0)
dataset = Texts()
loader = DataLoader(dataset, BATCH_SIZE, shuffle=True, collate_fn=collate)
model = Classifier()
optimizer = torch.optim.Adam(model.parameters())
for tokens, labels in loader:
    logits = model(tokens)
    loss = F.cross_entropy(logits, labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
torch.save(model.state_dict(), "model.pt")

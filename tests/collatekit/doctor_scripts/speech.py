"""Transcribe and denoise synthetic audio, under autocast and with a GradScaler."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

BANDS, WIDTH, LETTERS = 9, 12, 6


class Recordings(Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        wave = np.random.default_rng(index).normal(size=200 + 16 * index)
        wave *= np.random.uniform(0.5, 2)  # a random gain
        wave = torch.tensor(wave, dtype=torch.float32)
        spectrum = torch.stft(wave, 16, 16, window=torch.hann_window(16), return_complex=True)
        return spectrum.abs().log1p().T, torch.randint(1, LETTERS, (2 + index // 10,))


def collate(samples):
    spectra, texts = zip(*samples, strict=True)
    lengths = torch.tensor([len(spectrum) for spectrum in spectra])
    clean = pad_sequence(spectra, batch_first=True).mT  # [B, BANDS, T]
    return clean, lengths, torch.cat(texts), torch.tensor([len(text) for text in texts])


class MaskedBatchNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH, 1))

    def forward(self, x, mask):
        count = mask.sum()
        mean = (x * mask).sum((0, 2), keepdim=True) / count
        variance = ((x - mean) * mask).square().sum((0, 2), keepdim=True) / count
        return self.weight * (x - mean) / (variance + 1e-5).sqrt()


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv1d(BANDS, WIDTH, 5, padding=2)
        self.norm = MaskedBatchNorm()
        self.second = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.letters = nn.Conv1d(WIDTH, LETTERS, 1)
        self.denoised = nn.Conv1d(WIDTH, BANDS, 1)

    def forward(self, noisy, mask):
        x = self.first(noisy * mask)
        x = self.norm(x, mask)
        x = self.second(F.gelu(x) * mask)
        return self.letters(x).permute(2, 0, 1).log_softmax(2), self.denoised(x)


def main():
    loader = DataLoader(Recordings(), 4, shuffle=True, collate_fn=collate)
    model = Listener()
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu")
    for clean, lengths, texts, text_lengths in loader:
        mask = (torch.arange(clean.size(2)) < lengths[:, None])[:, None]  # [B, 1, T]
        with torch.autocast("cpu", torch.bfloat16):
            scores, denoised = model(clean + 0.1 * torch.randn_like(clean), mask)
            spelling = F.ctc_loss(scores.float(), texts, lengths, text_lengths)
            errors = (denoised - clean).abs().mean(1, keepdim=True)
            noise = (errors * mask).sum() / mask.sum()
        scaler.scale(spelling + noise).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()

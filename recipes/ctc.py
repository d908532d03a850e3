"""Audio with CTC: features [C, T] padded in time, and transcripts of lengths of their own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from collatekit import Collate, Pack, Pad

CHANNELS, LETTERS = 8, 6  # letter 0 is CTC's blank
Batch = tuple[Tensor, Tensor, Tensor, Tensor]


def make_samples() -> list[Any]:
    """Synthetic samples {"audio": [C, T], "text": [S]}."""
    return [
        {"audio": torch.randn(CHANNELS, frames), "text": torch.randint(1, LETTERS, (letters,))}
        for frames, letters in [(31, 4), (12, 2), (1, 0), (20, 5)]
    ]


def plain_collate(samples: list[Any]) -> Batch:
    # pad_sequence pads dim 0. Given [C, T] it fails, or silently repeats a clip of one frame.
    clips, texts = [s["audio"].T for s in samples], [s["text"] for s in samples]
    audio = pad_sequence(clips, batch_first=True).mT  # [B, C, T]
    frames, letters = (torch.tensor([len(x) for x in field]) for field in (clips, texts))
    return audio, frames, torch.cat(texts), letters


COLLATE = Collate({"audio": Pad(dims=-1), "text": Pack()})  # ctc_loss takes packed targets


def kit_collate(samples: list[Any]) -> Batch:
    batch = COLLATE(samples)
    return batch["audio"].data, batch["audio"].lengths, batch["text"].values, batch["text"].lengths


class Model(nn.Module):
    def __init__(self, size: int = 16) -> None:
        super().__init__()
        self.conv = nn.Conv1d(CHANNELS, size, kernel_size=3, stride=2, padding=1)
        self.rnn, self.output = nn.GRU(size, size, bidirectional=True), nn.Linear(2 * size, LETTERS)

    def forward(self, batch: Batch) -> Tensor:
        """[B], each clip's loss."""
        audio, frames, text, letters = batch
        # One convolution on zero padding is exact. A second would need the padding zeroed again.
        x = self.conv(audio).relu().permute(2, 0, 1)  # [T / 2, B, D]
        frames = (frames + 1) // 2  # the lengths must follow the stride
        x, _ = pad_packed_sequence(
            self.rnn(pack_padded_sequence(x, frames, enforce_sorted=False))[0]
        )
        return F.ctc_loss(self.output(x).log_softmax(2), text, frames, letters, reduction="none")


def main() -> None:
    audio, frames, _, letters = batch = kit_collate(make_samples())
    print(f"audio {list(audio.shape)}, frames {frames.tolist()}, letters {letters.tolist()}")
    print(f"loss {Model()(batch).sum() / letters.sum():.3f}")


if __name__ == "__main__":
    main()

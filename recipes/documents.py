"""Documents of sentences of words: pack the sentences, and pad only the words.

Padding both levels would invent sentences of length 0, which an RNN refuses.
B documents, S sentences in all, L words in the longest.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence, pad_sequence

from collatekit import Collate, Pack, Pad

WORDS = 20
Batch = tuple[Tensor, Tensor, Tensor, Tensor]


def make_samples() -> list[Any]:
    """Synthetic samples {"sentences": [[word, ...], ...], "y": class}."""
    return [
        {"sentences": [torch.randint(WORDS, (n,)).tolist() for n in lengths], "y": len(lengths) % 2}
        for lengths in [(3, 1), (2,), (6, 2, 4)]
    ]


def plain_collate(samples: list[Any]) -> Batch:
    sentences = [torch.tensor(words) for sample in samples for words in sample["sentences"]]
    return (
        pad_sequence(sentences, batch_first=True),  # [S, L]
        torch.tensor([len(words) for words in sentences]),  # [S]
        torch.tensor([len(sample["sentences"]) for sample in samples]),  # [B]
        torch.tensor([sample["y"] for sample in samples]),
    )


COLLATE = Collate({"sentences": Pack(Pad())})


def kit_collate(samples: list[Any]) -> Batch:
    batch = COLLATE(samples)
    documents = batch["sentences"]
    return documents.values.data, documents.values.lengths, documents.lengths, batch["y"]


class Model(nn.Module):
    def __init__(self, size: int = 16) -> None:
        super().__init__()
        self.embed, self.output = nn.Embedding(WORDS, size), nn.Linear(size, 2)
        self.over_words, self.over_sentences = nn.GRU(size, size), nn.GRU(size, size)

    def forward(self, batch: Batch) -> Tensor:
        """[B], each document's loss."""
        words, word_counts, sentence_counts, labels = batch
        packed = pack_padded_sequence(self.embed(words), word_counts, True, enforce_sorted=False)
        sentences = self.over_words(packed)[1][0]  # [S, D]
        documents = pack_sequence(sentences.split(sentence_counts.tolist()), enforce_sorted=False)
        states = self.over_sentences(documents)[1][0]  # [B, D]
        return F.cross_entropy(self.output(states), labels, reduction="none")


def main() -> None:
    words, _, sentence_counts, _ = batch = kit_collate(make_samples())
    print(f"words {list(words.shape)}, sentences per document {sentence_counts.tolist()}")
    print(f"loss {Model()(batch).mean():.3f}")


if __name__ == "__main__":
    main()

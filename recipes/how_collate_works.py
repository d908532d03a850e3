"""What `collate_fn` is for, shown by printing what really happens."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from collatekit import Collate, Pad

Sample = tuple[Tensor, int]


class Sentences(Dataset[Sample]):
    def __init__(self, talk: bool = False) -> None:
        self.sentences, self.talk = [[5, 6, 7], [8], [9, 4], [3]], talk

    def __len__(self) -> int:
        return len(self.sentences)

    def __getitem__(self, index: int) -> Sample:
        sample = torch.tensor(self.sentences[index]), index % 2
        if self.talk:
            print(f"dataset[{index}] returns {sample}")
        return sample


def talkative(batch: list[Sample]) -> str:
    print(f"collate_fn gets a {type(batch).__name__}: {batch}")
    return f"whatever collate_fn returned for {len(batch)} samples"


def where(batch: list[Sample]) -> str:
    worker = get_worker_info()
    return "the main process" if worker is None else f"worker {worker.id}"


def pad_by_hand(batch: list[Sample]) -> tuple[Tensor, Tensor, Tensor]:
    sentences, labels = zip(*batch, strict=True)
    lengths = [len(sentence) for sentence in sentences]
    padded = torch.zeros(len(batch), max(lengths), dtype=torch.int64)  # [B, L]
    for row, sentence in zip(padded, sentences, strict=True):
        row[: len(sentence)] = sentence
    return padded, torch.tensor(lengths), torch.tensor(labels)


def pad_with_pad_sequence(batch: list[Sample]) -> tuple[Tensor, Tensor, Tensor]:
    sentences, labels = zip(*batch, strict=True)
    lengths = torch.tensor([len(sentence) for sentence in sentences])
    return pad_sequence(list(sentences), batch_first=True), lengths, torch.tensor(labels)


def pad_with_collate(batch: list[Sample]) -> tuple[Tensor, Tensor, Tensor]:
    sentences, labels = Collate({0: Pad()})(batch)
    return sentences.data, sentences.lengths, labels


def one_line(value: Any) -> str:
    return " ".join(repr(value).split())


def main() -> None:
    print("1. Where does `batch` come from, and how often is collate_fn called?")
    for batch in DataLoader(Sentences(talk=True), batch_size=2, collate_fn=talkative):
        print(f"the loop gets: {batch}")

    print("\n2. In which process does it run?")
    for workers in (0, 2):
        loader = DataLoader(Sentences(), batch_size=2, collate_fn=where, num_workers=workers)
        print(f"num_workers={workers}: {list(loader)}")

    print("\n3. What does the default do?")
    examples: dict[str, list[Any]] = {
        "tensors are stacked": [torch.tensor([1, 2]), torch.tensor([3, 4])],
        "tuples go field by field": [(1, "a"), (2, "b")],
        "dicts go key by key": [{"x": 1}, {"x": 2}],
        "lists are transposed": [[1, 2, 3], [4, 5, 6]],
    }
    for what, samples in examples.items():
        print(f"{what}: {samples} -> {one_line(default_collate(samples))}")
    try:
        next(iter(DataLoader(Sentences(), batch_size=2)))
    except RuntimeError as error:
        print(f"different sizes fail: {error}")

    print("\n4. Three ways to pad, each giving tokens, lengths and labels")
    for collate in (pad_by_hand, pad_with_pad_sequence, pad_with_collate):
        tensors = next(iter(DataLoader(Sentences(), batch_size=3, collate_fn=collate)))
        print(f"{collate.__name__}: {[tensor.tolist() for tensor in tensors]}")


if __name__ == "__main__":
    main()

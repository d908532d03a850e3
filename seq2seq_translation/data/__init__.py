"""The dataset: a DataFrame of sentence pairs, served as {"input": [1, L], "output": [1, L']}."""

from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor
from torch.utils.data import Dataset

from examplekit.args import TrainArgs
from examplekit.resuming import make_splits
from examplekit.splits import Splits

from .readers import Pair, ReaderArgs, read_pairs
from .synthetic import synthetic_splits
from .vocab import Vocabulary, tokenise


class TranslationDataset(Dataset[dict[str, Tensor]]):
    def __init__(self, frame: pd.DataFrame, vocabulary: Vocabulary) -> None:
        self.frame, self.vocabulary = frame, vocabulary
        self.ids = list(map(vocabulary.encode, frame["English"], frame["Hinglish"]))
        self.sizes = [(len(source), len(target)) for source, target in self.ids]

    @classmethod
    def from_pairs(cls, pairs: list[Pair], vocabulary: Vocabulary) -> "TranslationDataset":
        return cls(pd.DataFrame(pairs, columns=["English", "Hinglish"]), vocabulary)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        source, target = self.ids[index]
        # The extra brackets are the leading 1 that a tokenizer's return_tensors="pt" also adds.
        return {"input": torch.tensor([source]), "output": torch.tensor([target])}


@dataclass
class DataArgs(ReaderArgs, TrainArgs):
    """The flags that every example trains with, and this one's reader's."""


def load_splits(args: DataArgs) -> tuple[Splits[Pair], Vocabulary]:
    """The pairs, and the vocabulary of those that are trained on."""

    def read() -> dict[str, list[Pair]]:
        return read_pairs(args.data, args) if args.data else synthetic_splits()

    splits = make_splits(args, read, input_of=lambda pair: tuple(tokenise(pair[0])))
    return splits, Vocabulary.from_pairs(splits.train)

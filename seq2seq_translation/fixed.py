"""Train the translator on padded batches of sentences of similar length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor
from torch.utils.data import DataLoader

from collatekit import Collate, Pad, Padded
from examplekit.args import TrainArgs, parse_training
from examplekit.batching import batch_sampler, per_sample
from examplekit.errors import run_command
from examplekit.loop import Task, View
from examplekit.run import Run
from examplekit.splits import complete
from seq2seq_translation.collate import Collater
from seq2seq_translation.data import TranslationDataset
from seq2seq_translation.model import PAD, Translator, token_losses
from seq2seq_translation.readers import Pair, ReaderArgs, read_pairs
from seq2seq_translation.scores import closing_scores, score
from seq2seq_translation.synthetic import synthetic_splits
from seq2seq_translation.vocab import FIRST_WORD, Vocabulary


@dataclass
class Args(ReaderArgs, TrainArgs):
    """Train an English→Hinglish LSTM. `--data hinglish-top` downloads a public data set."""

    example = "seq2seq_translation"

    lr: float = 3e-3
    """Learning rate."""
    strategy: Literal["pad"] = "pad"
    """This example has one strategy."""


def squeeze_and_pad(rows: list[Tensor]) -> Padded:
    return Pad(value=PAD)([row.squeeze(0) for row in rows])  # [1, L] -> [L] -> [B, L]


COLLATE = Collate({"input": squeeze_and_pad, "output": squeeze_and_pad})


def to_inputs(batch: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The source [S, B], its lengths, the target [T, B] and its lengths."""
    source, target = batch["input"], batch["output"]
    if isinstance(source, Padded):
        return source.data.T, source.lengths, target.data.T, target.lengths
    return source, batch["input_lengths"], target, batch["output_lengths"]  # from collate.py


def loss(model: Translator, batch: dict[str, Any]) -> tuple[Tensor, int]:
    source, source_lengths, target, target_lengths = to_inputs(batch)
    probabilities = model(source, source_lengths, target[:-1])  # each step predicts the next
    per_token = token_losses(probabilities, target[1:], target_lengths - 1)
    return per_token.sum(), len(per_token)


def translate(model: Translator, loader: Any) -> list[str]:
    """The translations of a loader's sentences, in the dataset's order."""
    ids = per_sample(model, loader, lambda batch: model.translate(*to_inputs(batch)[:2]))
    return list(map(loader.dataset.vocabulary.decode, ids, loader.dataset.frame["English"]))


def evaluate(model: Translator, loader: Any) -> dict[str, float]:
    return score(translate(model, loader), loader.dataset.frame["Hinglish"])


def view(batch: dict[str, Any]) -> View:
    source, source_lengths, target, target_lengths = to_inputs(batch)
    return {
        "source ids": Padded(source.T, source_lengths[:, None]),
        "target ids": Padded(target.T, target_lengths[:, None]),
    }


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_training(Args, argv)
    run = Run(args, default_epochs=20 if args.data else 6)
    found = read_pairs(args.data, args) if args.data else synthetic_splits()
    splits = complete(found, args.seed, args.limit)
    vocabulary = Vocabulary.from_pairs(splits.train)
    print(
        f"read {args.data or 'synthetic pairs'}: {len(vocabulary.words):,} words in the vocabulary"
    )

    def loader(pairs: list[Pair], training: bool = False) -> DataLoader[Any]:
        dataset = TranslationDataset.from_pairs(pairs, vocabulary)
        return DataLoader(
            dataset,
            batch_sampler=batch_sampler(args, dataset.sizes, training, cost=sum),
            collate_fn=Collater(pad_index=PAD) if args.plain else COLLATE,
            num_workers=args.num_workers,
            pin_memory=run.pin_memory,
        )

    model = Translator(len(vocabulary), FIRST_WORD)
    train, validation = loader(splits.train, training=True), loader(splits.validation)
    task = Task(model, train, validation, loss, evaluate, view)
    run.train(task, splits, setup={"words": vocabulary.words})

    scores, overlap = closing_scores(translate(run.best_model(), loader(splits.test)), splits)
    print(
        f"\n{overlap['test']:.1%} of the test and {overlap['validation']:.1%} of the validation "
        "sentences are in the training data too."
    )
    run.finish(scores, baseline="copy the source", overlap=overlap)


if __name__ == "__main__":
    run_command(main)

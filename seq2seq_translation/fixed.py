"""Train the translator on padded batches of sentences of similar length."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.utils.data import DataLoader

import examplekit as kit
from seq2seq_translation.collate import Collater
from seq2seq_translation.data import DataArgs, Pair, TranslationDataset, load_splits
from seq2seq_translation.evaluation import evaluate, evaluate_finally
from seq2seq_translation.model import PAD, Translator, token_losses

# What is imported and not used is here for programs and pickles that name it by this module.
from seq2seq_translation.strategies import (
    COLLATE,
    in_parts,
    parts_of,
    squeeze_and_pad,  # noqa: F401 (pickled collates name it here)
    to_inputs,
    view,
)


def fit(training: kit.Training, train: DataLoader[Any], validation: DataLoader[Any]) -> None:
    for _ in training.epochs():  # those that are left, after --resume
        for batch in training.batches(train):  # on the device, with the gradients cleared
            total, count = torch.zeros((), device=training.device), 0
            for part in parts_of(batch):  # the whole batch, unless --strategy is micro-batch
                with training.autocast():  # with --amp
                    summed, targets = loss(training.model, part)  # over the real target tokens
                summed.backward()
                total, count = total + summed.detach(), count + targets  # .item() would wait
                training.count_padding(view(part))
            training.step(total, count)  # divides by the count, clips, and updates
        training.end_epoch(evaluate(training.average, validation))  # saves and logs


def loss(model: Translator, batch: dict[str, Any]) -> tuple[Tensor, int]:
    source, source_lengths, target, target_lengths = to_inputs(batch)
    probabilities = model(source, source_lengths, target[:-1])  # each step predicts the next
    per_token = token_losses(probabilities, target[1:], target_lengths - 1)
    return per_token.sum(), len(per_token)


@dataclass
class Args(DataArgs):
    """Train an English→Hinglish LSTM. `--data hinglish-top` downloads a public data set."""

    example = "seq2seq_translation"

    lr: float = 3e-3
    """Learning rate."""
    strategy: Literal["pad", "micro-batch"] = "pad"
    """Batches of similar length, or random ones that each run in parts of similar length."""
    part_budget: int | None = None
    """Padded positions in a micro-batch. Default: the real ones of an average batch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        kit.require_at_least(self, part_budget=1)
        self.require_default_strategy_for_plain(self.strategy, "pad")
        if self.strategy == "micro-batch":
            if self.budget:
                raise kit.UserError("--strategy micro-batch takes --batch-size and --part-budget.")
            self.no_bucket = True
        elif self.part_budget:
            raise kit.UserError("--part-budget needs --strategy micro-batch.")


def main(argv: Sequence[str] | None = None) -> None:
    args = kit.parse_training(Args, argv)
    run = kit.Run(args, default_epochs=20 if args.data else 6)
    splits, vocabulary = load_splits(args)
    words = vocabulary.words
    print(f"read {args.data or 'synthetic pairs'}: {len(words):,} words in the vocabulary")

    def loader(pairs: list[Pair], training: bool = False) -> DataLoader[Any]:
        dataset = TranslationDataset.from_pairs(pairs, vocabulary)
        collate: Any = COLLATE if args.collatekit else Collater(pad_index=PAD)
        if training and args.strategy == "micro-batch":
            collate = in_parts(collate, dataset.sizes, args.batch_size, args.part_budget)
        return DataLoader(
            dataset,
            batch_sampler=kit.batch_sampler(args, dataset.sizes, training, cost=sum),  # by length
            collate_fn=collate,
            num_workers=args.num_workers,
            pin_memory=run.pin_memory,
        )

    train, validation = loader(splits.train, training=True), loader(splits.validation)
    model = Translator(len(vocabulary), vocabulary.first_word)
    training = run.start(model, splits, setup={"words": words})
    fit(training, train, validation)

    scores, overlap = evaluate_finally(training.best_model(), loader(splits.test), splits)
    run.show_batch(view(parts_of(kit.ordinary_batch(train))[0]))
    run.finish(scores, baseline="copy the source", overlap=overlap)


if __name__ == "__main__":
    kit.run_command(main)

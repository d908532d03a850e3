"""Train the translator of model.py on padded batches of sentences of similar length.

python -m seq2seq_translation.fixed                        # on synthetic pairs
python -m seq2seq_translation.fixed --data hinglish-top    # downloads a public data set
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

import examplekit as kit
from collatekit import BucketBatchSampler
from seq2seq_translation import strategies
from seq2seq_translation.collate import Collater
from seq2seq_translation.data import TranslationDataset, load_splits
from seq2seq_translation.evaluation import evaluate, evaluate_finally
from seq2seq_translation.model import PAD, Translator, token_losses


@dataclass
class Args(strategies.StrategyArgs):
    """Train an English→Hinglish LSTM. `--data hinglish-top` downloads a public data set."""

    example = "seq2seq_translation"

    lr: float = 3e-3
    """Learning rate."""


def make_loader(dataset: TranslationDataset, args: Args, training: bool = False) -> DataLoader[Any]:
    if strategies.is_asked_for(args):
        return strategies.make_loader(dataset, args, training)
    rank, world_size = kit.rank_and_world_size(training)  # 0 and 1, unless under torchrun
    sampler = BucketBatchSampler(
        dataset.sizes,  # pairs of similar lengths share a batch, so that little is padded
        batch_size=args.batch_size,
        budget=kit.budget(args, dataset.sizes, cost=sum),  # the most tokens in a batch, or None
        cost=sum,  # a pair costs its source's tokens plus its target's
        shuffle=training,
        seed=args.seed,
        rank=rank,
        world_size=world_size,
    )
    return DataLoader(
        dataset,
        batch_sampler=sampler,
        collate_fn=Collater(pad_index=PAD),
        num_workers=args.num_workers,
        pin_memory=args.pin_memory,
    )


def loss(model: Translator, batch: dict[str, Tensor]) -> tuple[Tensor, int]:
    """The loss summed over the real target tokens, and their number."""
    target = batch["output"]  # [T, B]. Each step reads one token, and predicts the next.
    probabilities = model(batch["input"], batch["input_lengths"], target[:-1])
    per_token = token_losses(probabilities, target[1:], batch["output_lengths"] - 1)
    return per_token.sum(), len(per_token)


def fit(training: kit.Training, train: DataLoader[Any], validation: DataLoader[Any]) -> None:
    for _ in training.epochs():  # those that are left, after --resume
        for batch in training.batches(train):  # on the device, with the gradients cleared
            with training.autocast():  # with --amp
                total, count = loss(training.model, batch)
            total.backward()
            training.step(total, count)  # divides by the count, clips, and calls optimizer.step()
            training.count_padding(strategies.view(batch))
        training.end_epoch(evaluate(training.average, validation))  # saves and logs


def main(argv: Sequence[str] | None = None) -> None:
    args = kit.parse_training(Args, argv)
    run = kit.Run(args, default_epochs=20 if args.data else 6)
    splits, vocabulary = load_splits(args)
    words = vocabulary.words
    print(f"read {args.data or 'synthetic pairs'}: {len(words):,} words in the vocabulary")
    train = make_loader(
        TranslationDataset.from_pairs(splits.train, vocabulary), args, training=True
    )
    validation = make_loader(TranslationDataset.from_pairs(splits.validation, vocabulary), args)
    test = make_loader(TranslationDataset.from_pairs(splits.test, vocabulary), args)

    model = Translator(len(vocabulary), vocabulary.first_word)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr, weight_decay=0.1, fused=True)
    training = run.start(model, splits, {"words": words}, optimizer)  # predict.py needs the words
    fit(training, train, validation)

    scores, overlap = evaluate_finally(training.best_model(), test, splits)
    run.show_batch(strategies.view(kit.ordinary_batch(train)))
    run.finish(scores, baseline="copy the source", overlap=overlap)


# Collates that were pickled with version 1 look for this here. A copy of this file doesn't need it.
squeeze_and_pad = strategies.squeeze_and_pad

if __name__ == "__main__":
    kit.run_command(main)

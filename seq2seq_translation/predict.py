"""Translate sentences with a saved run."""

from collections.abc import Sequence
from dataclasses import dataclass

import tyro
from torch.utils.data import DataLoader

from collatekit import BucketBatchSampler
from examplekit.args import PredictArgs, parse_prediction
from examplekit.errors import run_command
from examplekit.run_folder import load_trained
from seq2seq_translation.data import TranslationDataset
from seq2seq_translation.fixed import COLLATE, translate
from seq2seq_translation.model import Translator
from seq2seq_translation.readers import check_length
from seq2seq_translation.vocab import FIRST_WORD, Vocabulary


@dataclass
class Args(PredictArgs):
    """Print one translation per sentence."""

    inputs: tyro.conf.Positional[tuple[str, ...]] = ()
    """Sentences, each in quotes."""


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_prediction(Args, argv)
    for number, sentence in enumerate(args.inputs, 1):
        check_length(sentence, f"sentence {number}")
    setup, weights = load_trained(args.run, "seq2seq_translation")
    vocabulary = Vocabulary(setup["words"])
    model = Translator(len(vocabulary), FIRST_WORD)
    model.load_state_dict(weights)

    dataset = TranslationDataset.from_pairs([(text, "") for text in args.inputs], vocabulary)
    sampler = BucketBatchSampler(dataset.sizes, batch_size=args.batch_size, shuffle=False)
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=COLLATE)
    # In float64, so that rounding, which does vary with the batch, can't tip a close call.
    translations = translate(model.double().eval(), loader)
    for sentence, translation in zip(args.inputs, translations, strict=True):
        print(translation if sentence.strip() else "")


if __name__ == "__main__":
    run_command(main)

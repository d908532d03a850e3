"""Translate sentences with a saved run.

python -m seq2seq_translation.predict --run runs/mine "set an alarm for noon"
"""

import os
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import tyro

import collatekit
from examplekit.args import PredictArgs, parse_prediction, require_at_least
from examplekit.errors import UserError, note, printable, require_list, run_command
from examplekit.run_folder import load_trained
from examplekit.text import decode_text
from seq2seq_translation.collate import Collater
from seq2seq_translation.data import TranslationDataset
from seq2seq_translation.data.readers import check_length
from seq2seq_translation.data.vocab import FIRST_WORD, Vocabulary
from seq2seq_translation.evaluation import translated_ids
from seq2seq_translation.model import PAD, Translator

WIDEST_COLUMN = 60  # so that one long sentence doesn't push all translations off the screen


class TrainedRun:
    """The best epoch of the run in `folder`: its `model` and its `vocabulary`."""

    def __init__(self, folder: str | Path) -> None:
        setup, weights = load_trained(Path(folder), "seq2seq_translation")
        self.vocabulary = Vocabulary(setup["words"])
        self.model = Translator(len(self.vocabulary), FIRST_WORD)
        self.model.load_state_dict(weights)
        # In float64, so that rounding, which does vary with the batch, can't tip a close call.
        self.model.double().eval()

    def predict(self, sentences: Sequence[str], batch_size: int = 32, beam: int = 1) -> list[str]:
        """The translation of each sentence. A blank one stays blank. A `beam` of 1 is greedy."""
        require_list(sentences)
        pairs = [(sentence, "") for sentence in sentences if sentence.strip()]
        dataset = TranslationDataset.from_pairs(pairs, self.vocabulary)
        ids = collatekit.predict(
            self.model,
            dataset,
            Collater(pad_index=PAD),
            sizes=dataset.sizes,
            batch_size=batch_size,
            forward=partial(translated_ids, beam=beam),
        )
        translations = map(self.vocabulary.decode, ids, dataset.frame["English"])
        return [next(translations) if sentence.strip() else "" for sentence in sentences]


@dataclass
class Args(PredictArgs):
    """Print one translation per sentence."""

    inputs: tyro.conf.Positional[tuple[str, ...]] = ()
    """Sentences, each in quotes."""
    input: str | None = None
    """A text file with one sentence a line, or - for standard input. Blank lines stay blank."""
    encoding: str | None = None
    """The encoding of --input, such as cp1252, if it isn't UTF-8, UTF-16 or UTF-32."""
    beam: int = 1
    """How many beginnings of a translation to follow at once. 1 is greedy."""
    pretty: bool = False
    """Print each sentence beside its translation."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(self, beam=1)

    def check_inputs(self) -> None:
        if self.inputs and self.input is not None:
            raise UserError("There are sentences and an --input too. Give one or the other.")
        if not self.inputs and not self.input:
            raise UserError("There is nothing to predict. Give sentences, or --input FILE.")


def read_sentences(args: Args) -> list[str]:
    if args.input is None:
        for number, sentence in enumerate(args.inputs, 1):
            check_length(sentence, f"sentence {number}")
            if sentence == "-" or os.path.isfile(sentence):
                note(f"{sentence} is taken for a sentence. To read from it, use --input {sentence}")
        return list(args.inputs)
    name = "standard input" if args.input == "-" else args.input
    try:
        raw = sys.stdin.buffer.read() if args.input == "-" else Path(args.input).read_bytes()
    except OSError as error:
        raise UserError(
            f"--input {name} can't be read: {error.strerror}. Check the path."
        ) from None
    text = decode_text(raw, name, args.encoding)
    # Not splitlines(), which also splits at characters that other tools don't count as line ends.
    lines = text.removesuffix("\n").split("\n") if text else []
    for number, line in enumerate(lines, 1):
        check_length(line, f"{name}:{number}")
    return lines


def screen_width(text: str) -> int:
    """Accents and vowel signs above or below take no column, and Chinese characters two."""
    spacing = [c for c in text if unicodedata.category(c) not in ("Mn", "Me", "Cf")]
    return sum(2 if unicodedata.east_asian_width(c) in ("W", "F") else 1 for c in spacing)


def side_by_side(sentences: list[str], translations: list[str]) -> list[str]:
    sentences = [printable(" ".join(sentence.split())) for sentence in sentences]
    width = min(max(map(screen_width, sentences), default=0), WIDEST_COLUMN)
    return [
        f"{source}{' ' * (width - screen_width(source))}  |  {target}" if source else ""
        for source, target in zip(sentences, translations, strict=True)
    ]


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_prediction(Args, argv)
    run = TrainedRun(args.run)
    sentences = read_sentences(args)
    lines = run.predict(sentences, args.batch_size, args.beam)
    for line in side_by_side(sentences, lines) if args.pretty else lines:
        print(printable(line))


if __name__ == "__main__":
    run_command(main)

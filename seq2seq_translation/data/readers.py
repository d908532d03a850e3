"""Sentence pairs from tables, from parallel text, or from the public Hinglish-TOP data set."""

import re
from dataclasses import dataclass
from pathlib import Path

from examplekit.download import cache_folder, download
from examplekit.errors import UserError
from examplekit.splits import RivalSplits, read_splits
from examplekit.tables import read_columns

from . import parallel
from .vocab import tokenise

Pair = tuple[str, str]

MAX_TOKENS = 1000
COLUMNS = [("English", "Hinglish"), ("en_query", "cs_query")]
HINGLISH_TOP_URL = (
    "https://raw.githubusercontent.com/google-research-datasets/Hinglish-TOP-Dataset/"
    "fdd3998a6573130659bfa1ce4b1ebe698df2bf3a/Dataset/Human%20Annotated%20Data"
)
HINGLISH_TOP_SHA256 = {
    "train.tsv": "8bcf9a01e467a97195631f1ec9983af27ef9a752b6d8f8537764e81814102360",
    "validation.tsv": "c713c7fb367713c3a5ed65b727d3d6329dd944f1032e786b06bcaedcf3cdc332",
    "test.tsv": "9f7bd4f80b15956143b4188a113981735264944ac825d6231b60cc2444533791",
}


@dataclass(kw_only=True)
class ReaderArgs:
    source_column: str | None = None
    """The column to translate from, by name or by number. Default: English, or en_query.
    With a file per language, such as train.en and train.hi, it is the language: en."""
    target_column: str | None = None
    """The column to translate into. Default: Hinglish, or cs_query."""
    encoding: str | None = None
    """The files' encoding, such as cp1252, if it isn't UTF-8, UTF-16 or UTF-32."""


def read_pairs(data: str, args: ReaderArgs) -> dict[str, list[Pair]]:
    """The pairs in each split that `data` has."""
    named = data == "hinglish-top" and not Path(data).exists()
    path = download_hinglish_top() if named else Path(data)
    try:
        return read_splits(
            path,
            lambda file: read_file(file, args),
            is_companion=lambda file: parallel.is_translation(file, args.source_column),
        )
    except RivalSplits as error:
        raise UserError(f"{error} {parallel.HINT}") from None


def read_file(path: Path, args: ReaderArgs) -> list[Pair]:
    sides = parallel.languages_of(path, args.source_column)
    if len(sides) > 1:
        rows = parallel.read_parallel(sides, args.target_column, args.encoding)
    else:
        choices = [(args.source_column or s, args.target_column or t) for s, t in COLUMNS]
        hint = f"Name the columns with --source-column and --target-column. {parallel.HINT}"
        table = read_columns(path, list(dict.fromkeys(choices)), hint, args.encoding)
        rows = list(table.itertuples(name=None))
    pairs = []
    for line, source, target in rows:
        check_length(source, f"{path}:{line}")
        check_length(target, f"{path}:{line}")
        pairs.append((source, target))
    return pairs


def check_length(sentence: str, place: str) -> None:
    if re.search("[\ud800-\udfff]", sentence):  # how Python holds a byte that it couldn't decode
        raise UserError(f"{place}: this text isn't valid UTF-8. Save or type it as UTF-8.")
    if len(sentence) > 100 * MAX_TOKENS or len(tokenise(sentence)) > MAX_TOKENS:
        raise UserError(
            f"{place}: this text is past the limit of {MAX_TOKENS:,} tokens or "
            f"{100 * MAX_TOKENS:,} characters. Split it into sentences."
        )


def download_hinglish_top() -> Path:
    folder = cache_folder() / "hinglish-top"
    for name, sha256 in HINGLISH_TOP_SHA256.items():
        download(f"{HINGLISH_TOP_URL}/{name}", folder / name, sha256)
    return folder

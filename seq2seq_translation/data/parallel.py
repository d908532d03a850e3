"""Parallel text: a file per language, as in train.en and train.hi, with one sentence a line."""

import re
from pathlib import Path

from examplekit.errors import UserError, report_skipped
from examplekit.splits import visible_entries
from examplekit.text import format_suffix, read_text

HINT = (
    "For a file per language, as in train.en and train.hi, name the one to translate from: "
    "--source-column en."
)
_TABLES = ".csv", ".tsv", ".json", ".jsonl"


def languages_of(file: Path, source: str | None) -> dict[str, Path]:
    """The files whose names differ from this one's in the language alone, with `source`'s first.

    It is empty if `file` is no parallel text, or has no side in the language `source`.
    """
    if not source or source.isdecimal() or not file.is_file() or format_suffix(file) in _TABLES:
        return {}
    # From the end, since train.en-hi.en names its pair of languages before its own.
    for word in reversed(list(re.finditer(r"[^._]+", file.name))):
        before, after = file.name[: word.start()], file.name[word.end() :]
        source_file = file.with_name(before + source + after)
        if source_file.is_file():
            pattern = re.compile(rf"{re.escape(before)}([^._]+){re.escape(after)}")
            matches = (pattern.fullmatch(entry.name) for entry in visible_entries(file.parent))
            sides = {match[1]: file.with_name(match[0]) for match in matches if match}
            return {source: source_file} | sides
    return {}


def is_translation(file: Path, source: str | None) -> bool:
    """Whether `file` is a side of parallel text other than the source."""
    sides = languages_of(file, source)
    return file in list(sides.values())[1:]


def read_parallel(
    sides: dict[str, Path], target: str | None, encoding: str | None
) -> list[tuple[int, str, str]]:
    """The line, the source and the target of each pair."""
    source_file, *others = sides.values()
    if target:
        others = [file for file in others if file == sides.get(target)]
    if len(others) != 1:
        raise UserError(
            f"{source_file} comes in {', '.join(sides)}. Put its translation beside it, and name "
            "that language with --target-column."
        )
    files = source_file, others[0]
    sources, targets = (_lines(file, encoding) for file in files)
    shorter = min(len(sources), len(targets))
    if any(sources[shorter:] + targets[shorter:]):  # blank lines at the end do no harm
        raise UserError(
            f"{files[0]} has {len(sources):,} lines, but {files[1]} has {len(targets):,}. Give "
            "each line its translation, on the same line of the other file."
        )
    pairs, problems = [], []
    for line, pair in enumerate(zip(sources, targets, strict=False), 1):
        if all(pair):
            pairs.append((line, *pair))
        elif any(pair):
            problems.append(f"{files[pair.index('')]}:{line}: no text.")
    report_skipped(problems, "pair")
    if not pairs:
        raise UserError(f"{files[0]} and {files[1]} have no usable pair. Add some.")
    return pairs


def _lines(file: Path, encoding: str | None) -> list[str]:
    # Not splitlines(), which also splits at characters that other tools don't count as line ends.
    text = read_text(file, encoding).removesuffix("\n")
    return [line.strip() for line in text.split("\n")]

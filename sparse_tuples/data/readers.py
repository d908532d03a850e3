"""Read records from any of the formats. A bad record is refused, by file and line."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from examplekit.errors import UserError, note, shorten
from examplekit.splits import read_splits
from examplekit.text import (
    format_suffix,
    is_json,
    json_values,
    numbered_lines,
    read_text,
    start_of_data,
)

from .records import FIELDS, MAX_NESTING, Record, check_size, from_fields, make_record, too_deep
from .tables import is_table, read_table
from .tuple_text import parse_tuples

Placed = tuple[str, Record]  # "file:line", and the record there

SVMLIGHT_SUFFIXES = (".svm", ".libsvm", ".svmlight")


@dataclass(kw_only=True)
class ReaderArgs:
    encoding: str | None = None
    """The files' encoding, such as cp1252, if it isn't UTF-8, UTF-16 or UTF-32."""


def read_records(path: Path, args: ReaderArgs) -> dict[str, list[Record]]:
    """The records in each split that `path` has, all with targets of one length."""
    found = read_splits(path, lambda file: read_file(file, args))
    first_place, (_, first_target) = found["train"][0]
    for place, (_, target) in (placed for split in found.values() for placed in split):
        if len(target) == 0:
            raise UserError(f"{place}: this record has no target. Add one, or remove the record.")
        if len(target) != len(first_target):
            raise UserError(
                f"{place}: the target has {len(target)} numbers, but the one at {first_place} has "
                f"{len(first_target)}. Give every record the same number."
            )
    return {split: [record for _, record in placed] for split, placed in found.items()}


def read_file(path: Path, args: ReaderArgs) -> list[Placed]:
    """Targets may be missing here, as they are in a file to predict from."""
    records = list(read_table(path) if is_table(path) else parse_text(path, args))
    if not records:
        raise UserError(f"{path} holds no records. Add some.")
    return records


def parse_text(path: Path, args: ReaderArgs) -> Iterator[Placed]:
    text = read_text(path, args.encoding)
    start = start_of_data(text)
    if format_suffix(path) in SVMLIGHT_SUFFIXES or re.match(
        r"[-+.\d]|qid:", text[start : start + 4]
    ):
        return parse_svmlight(text, path)
    return parse_json(text, path) if is_json(text, path) else parse_tuples(text, path)


def parse_json(text: str, path: Path) -> Iterator[Placed]:
    """One object per line, or the same objects indented or in one array."""
    for line, pairs in json_values(text, path, object_pairs_hook=tuple):  # a dict hides repeats
        yield f"{path}:{line}", _from_json(f"{path}:{line}", pairs)


def _from_json(place: str, pairs: Any) -> Record:
    example = '{"ids": [3, 8], "weights": [0.5, 2], "target": [1.5]}'
    if not isinstance(pairs, tuple):
        raise UserError(f"{place}: found {shorten(pairs)}. Write each record as {example}.")
    level = [value for _, value in pairs]
    for _ in range(MAX_NESTING):
        level = [item for value in level if isinstance(value, list | tuple) for item in value]
    if level:
        raise too_deep(place)

    keys = [key.strip().casefold() for key, _ in pairs]
    for key in FIELDS:
        if keys.count(key) > 1 or (key not in keys and key == "ids"):
            fault = "comes twice" if key in keys else "is missing"
            raise UserError(f'{place}: "{key}" {fault}. Write each record as {example}.')
    fields = {key: value for key, (_, value) in zip(keys, pairs, strict=True)}
    return from_fields(place, fields)


def parse_svmlight(text: str, path: Path) -> Iterator[Placed]:
    """Lines of `label id:weight id:weight # comment`. Ids are kept as written."""
    queries = 0
    for line, content in numbered_lines(text):
        place, tokens = f"{path}:{line}", content.partition("#")[0].split()
        if not tokens:
            continue
        check_size(place, len(tokens) - 1)
        target, ids, weights = [], [], []
        for index, token in enumerate(tokens):
            key, colon, value = token.partition(":")
            try:
                if "_" in token:  # int() and float() would read 1_0 as ten
                    raise ValueError(token)
                if index == 0 and not colon:
                    target.append(float(token))
                elif key == "qid":
                    queries += 1
                else:
                    ids.append(int(key))
                    weights.append(float(value))
            except ValueError:
                raise UserError(
                    f"{place}: can't read {shorten(token)}. Write one number as the label, then "
                    "id:weight pairs, as in `1 3:0.5 8:2`."
                ) from None
        yield place, make_record(place, ids, weights, target)
    if queries:
        note(f"{path}: the qid of {queries} line(s) is not used")

"""Read a text file, however it was saved, and go through its lines or JSON values."""

import bz2
import gzip
import json
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .errors import UserError

_UNPACKERS = {".gz": gzip.decompress, ".bz2": bz2.decompress, ".xz": lzma.decompress}
_COMMENTS = re.compile(r"(?:\s+|#.*|//.*)*")
_BETWEEN_VALUES = re.compile(r"(?:[\s,\ufeff]+|#.*|//.*)*")


def read_text(path: Path, encoding: str | None = None) -> str:
    raw = path.read_bytes()
    try:
        raw = _UNPACKERS.get(path.suffix.casefold(), bytes)(raw)
    except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
        raise UserError(f"{path} can't be unpacked: {error}. Download it again.") from None
    return decode_text(raw, path, encoding)


def format_suffix(path: Path) -> str:
    """The suffix beneath any compression: .svm for data.svm.bz2."""
    return (Path(path.stem) if path.suffix.casefold() in _UNPACKERS else path).suffix.casefold()


def decode_text(raw: bytes, path: Path | str, encoding: str | None = None) -> str:
    """The text, with no byte-order mark and "\\n" as the only line end. Errors name `path`."""
    if raw.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"PAR1")):
        raise UserError(f"{path} is a workbook or an archive. Unpack it, or save it as text.")
    # UTF-16 and UTF-32 show in the first bytes. Nothing tells one 8-bit encoding from another.
    encoding = encoding or json.detect_encoding(raw)
    try:
        text = _with_plain_line_ends(raw.decode(encoding)).removeprefix("\ufeff")
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(encoding, "replace")
        line = _with_plain_line_ends(before).count("\n") + 1
        raise UserError(
            f"{path}:{line}: these bytes aren't {encoding}. Correct this line, or, if the whole "
            "file has another encoding, name it, as in --encoding cp1252."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(
            f"{path}:{line}: holds a NUL byte, so it isn't text. Save it as UTF-8 text, or name "
            "its encoding with --encoding."
        )
    return text


def _with_plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def numbered_lines(text: str, first: int = 1) -> Iterator[tuple[int, str]]:
    """Each line with its end. Blank lines, of which there may be millions, come in one piece."""
    for match in re.finditer(r"\s*\n|[^\n]+\n*", text):
        yield first, match[0]
        first += match[0].count("\n")


def start_of_data(text: str) -> int:
    """The place of the first character that is neither blank nor in a comment."""
    return _skip(_COMMENTS, text, 0)


def is_json(text: str, path: Path) -> bool:
    opens = re.compile(r"\[?\s*{").match(text, start_of_data(text))
    return bool(opens) or format_suffix(path) in (".jsonl", ".ndjson")


def json_values(text: str, path: Path, **options: Any) -> Iterator[tuple[int, Any]]:
    """One value per line, or the same values indented or in one array, each with its line."""
    position, decoder = start_of_data(text), json.JSONDecoder(**options)
    if text.startswith("[", position) and text.rstrip().endswith("]"):
        position, text = position + 1, text.rstrip()[:-1]
    line, counted = 1, 0
    while (position := _skip(_BETWEEN_VALUES, text, position)) < len(text):
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            why = "it is nested too deep" if isinstance(error, RecursionError) else error
            raise UserError(
                f"{path}:{line}: this record isn't valid JSON ({why}). Correct it, or remove it."
            ) from None
        yield line, value


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    match = pattern.match(text, position)
    return match.end() if match else position

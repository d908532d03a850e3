"""Read a text file, however it was saved."""

import json
from pathlib import Path

from .errors import UserError, note


def read_text(path: Path, encoding: str | None = None) -> str:
    return decode_text(path.read_bytes(), path, encoding)


def decode_text(raw: bytes, path: Path | str, encoding: str | None = None) -> str:
    """The text, with no byte-order mark and "\\n" as the only line end. Errors name `path`."""
    if raw.startswith((b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or an archive. Unpack it, or save it as text.")
    codec = encoding or json.detect_encoding(raw)  # UTF-8, -16 or -32, with a mark or without
    try:
        text = raw.decode(codec)
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(codec, "replace").count("\n") + 1
        text = raw.decode("cp1252", "replace")
        # Excel's plain "CSV" is cp1252. A file with any real UTF-8 in it is damaged instead.
        if (
            encoding
            or codec != "utf-8"
            or not raw.decode(codec, "ignore").isascii()
            or "\ufffd" in text
        ):
            raise UserError(
                f"{path}:{line}: these bytes aren't {codec}. Save the file as UTF-8, or name its "
                "encoding with --encoding."
            ) from None
        note(f"{path}:{line}: not UTF-8, so read as cp1252. For another encoding, use --encoding.")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(
            f"{path}:{line}: holds a NUL byte, so it isn't text. Save it as UTF-8 text."
        )
    return text

"""The one place where the bytes of a file become text."""

import io
import os
from pathlib import Path

from samebits._extras import import_extra

FileName = str | os.PathLike[str]


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Those that are not blank. `str.splitlines` would also break at characters that a JSON string may hold."""
    # Files that were joined keep their byte order marks.
    lines = (line.lstrip("\N{ZERO WIDTH NO-BREAK SPACE}").strip() for line in io.StringIO(text, None))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def read_bytes(path: FileName) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from error


def decode_text(data: bytes, name: FileName) -> str:
    """Strict UTF-8, or the UTF-16 that a byte order mark announces. An error names the file as `name`."""
    try:
        text: str = import_extra("webencodings").decode(data, "utf-8", "strict")[0]
    except UnicodeDecodeError as error:
        if error.reason in ("unexpected end of data", "truncated data"):
            cause = "it ends inside a character; if it is whole, save it as UTF-8"
        else:
            line = error.object[: error.start].decode(error.encoding).count("\n") + 1
            cause = f"line {line} has the invalid byte 0x{error.object[error.start]:02x}; save it as UTF-8"
        raise ValueError(f"{name} is not {error.encoding.upper()} text: {cause}") from None
    if "\0" in text:
        raise ValueError(
            f"{name} is not UTF-8 text: it holds zero bytes, as do binary files, UTF-32, and UTF-16 with no byte order "
            "mark; save it as UTF-8"
        )
    return text.lstrip("\N{ZERO WIDTH NO-BREAK SPACE}")  # some tools add a mark to a file that has one

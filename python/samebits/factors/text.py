"""Reads text files as people save them."""

import codecs
import re
import warnings
from pathlib import Path

from samebits.factors.file import FileName

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_BINARY = re.compile(r"[\x00-\x08]")


def _declared_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # UTF-16 without a mark shows in the zero half of its spaces and Latin letters.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if max(even, odd) > max(4 * min(even, odd), len(data) / 100):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def read_text(path: FileName) -> str:
    """UTF-8, UTF-16 or marked UTF-32, with any line ends. Anything else is read as Windows-1252, with a warning."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from error
    encoding, guess = _declared_encoding(data), ""
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding is not None:
            raise ValueError(f"{path} is not valid {encoding} at byte {error.start}: save it as UTF-8") from None
        line = data.count(b"\n", 0, error.start) + 1
        text, guess = (
            data.decode("cp1252", "replace"),
            f"line {line} of {path} is not UTF-8: reading it as Windows-1252",
        )
    if _BINARY.search(text):
        raise ValueError(f"{path} holds binary data, not text: export it as plain UTF-8 text")
    if guess:
        warnings.warn(guess, stacklevel=2)
    text = re.sub(r"\r{0,2}\n|\r", "\n", text.replace("\N{ZERO WIDTH NO-BREAK SPACE}", "")).rstrip("\x1a")
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text

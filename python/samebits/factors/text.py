"""Reads the text files that factors are calibrated on."""

import re

from samebits._text import FileName, decode_text, read_bytes


def read_text(path: FileName) -> str:
    """The text with Unix line ends, and without the byte order marks that joining files leaves inside it."""
    text = decode_text(read_bytes(path), path).replace("\N{ZERO WIDTH NO-BREAK SPACE}", "")
    text = re.sub(r"\r{0,2}\n|\r", "\n", text).rstrip("\x1a")  # DOS tools end a file with Ctrl-Z
    if not text.strip():
        raise ValueError(f"{path} holds no text")
    return text

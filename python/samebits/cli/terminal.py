"""Makes text from a model or from its files safe to print."""

import re
from typing import TextIO

# C0 but for tab and newline; DEL and C1; and Unicode's embeddings, overrides and isolates, which reorder a line.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def _escape(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}"


def printable(text: str, stream: TextIO) -> str:
    """Escapes what a terminal would obey, and what the stream's encoding cannot show."""
    encoding = stream.encoding or "utf-8"
    return _CONTROL_CHARACTERS.sub(_escape, text).encode(encoding, "backslashreplace").decode(encoding)

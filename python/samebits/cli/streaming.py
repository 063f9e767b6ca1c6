"""Prints a model's text as its tokens come."""

import re
import sys
from typing import Any

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


def printable(text: str) -> str:
    """Escapes what a terminal would obey, and what its encoding cannot show."""
    encoding = sys.stdout.encoding or "utf-8"
    escaped = _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


class TextStream:
    """Holds tokens back while they end inside a character."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._shown: list[int] = []  # the last tokens printed; how a token reads depends on what precedes it
        self._held: list[int] = []

    def add(self, token: int) -> None:
        self._held.append(token)
        text = self._held_text()
        if text and not text.endswith(_UNFINISHED):
            print(printable(text), end="", flush=True)
            self._shown, self._held = self._held, []

    def finish(self) -> None:
        print(printable(self._held_text()), flush=True)

    def _held_text(self) -> str:
        return self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

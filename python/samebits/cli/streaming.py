"""Prints a model's text as its tokens come."""

import sys
from typing import Any

from samebits.cli.terminal import printable

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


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
            print(printable(text, sys.stdout), end="", flush=True)
            self._shown, self._held = self._held, []

    def finish(self) -> None:
        print(printable(self._held_text(), sys.stdout), flush=True)

    def _held_text(self) -> str:
        return self._decode(self._shown + self._held)[len(self._decode(self._shown)) :]

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True))

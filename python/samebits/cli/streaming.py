"""Prints a model's text as its tokens come."""

import sys
from collections.abc import Sequence
from typing import Any

from samebits.cli.terminal import printable
from samebits.decoder.text import UNFINISHED, continuation, reading_context


class TextStream:
    """Prints what a result's `.text` will hold. Tokens are held back while they end inside a character."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._before = reading_context(tokenizer, prompt)
        self._held: list[int] = []

    def add(self, token: int) -> None:
        self._held.append(token)
        text = continuation(self._tokenizer, self._before, self._held)
        if text and not text.endswith(UNFINISHED):
            print(printable(text, sys.stdout), end="", flush=True)
            self._before, self._held = reading_context(self._tokenizer, self._before + self._held), []

    def finish(self) -> None:
        print(printable(continuation(self._tokenizer, self._before, self._held), sys.stdout), flush=True)

"""Prints a model's text as its tokens come."""

import sys
from collections.abc import Sequence
from typing import Any

from samebits.cli.terminal import printable
from samebits.decoder.stops import before_stop
from samebits.decoder.text import UNFINISHED, continuation, reading_context


class TextStream:
    """Prints what a result's `.text` will hold. It holds back a cut character, and what may be a stop string."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int] = (), stop: Sequence[str] = ()) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._before = reading_context(tokenizer, prompt)
        self._held: list[int] = []
        self._unprinted = ""

    def add(self, token: int) -> None:
        self._held.append(token)
        text = continuation(self._tokenizer, self._before, self._held)
        if text and not text.endswith(UNFINISHED):
            text = self._unprinted + text
            sure = next((i for i in range(len(text)) if self._may_stop(text[i:])), len(text))
            print(printable(text[:sure], sys.stdout), end="", flush=True)
            self._before, self._held = reading_context(self._tokenizer, self._before + self._held), []
            self._unprinted = text[sure:]

    def finish(self) -> None:
        rest = self._unprinted + continuation(self._tokenizer, self._before, self._held)
        print(printable(before_stop(rest, self._stop), sys.stdout), flush=True)

    def _may_stop(self, text: str) -> bool:
        return any(string.startswith(text) or text.startswith(string) for string in self._stop)

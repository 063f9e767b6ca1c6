"""Finds the token that completes a stop string, without decoding every text at every token."""

from collections.abc import Sequence
from typing import Any

from samebits.decoder.text import UNFINISHED, continuation, reading_context


class Pieces(dict[int, str]):
    """Each token's text where it follows a word, worked out when it is first needed."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._word: list[int] = []

    def __missing__(self, token: int) -> str:
        self._word = self._word or list(self.tokenizer.encode("a", add_special_tokens=False, verbose=False))
        piece = self[token] = continuation(self.tokenizer, self._word, [token])
        return piece


class StopFinder:
    """Follows one text. Only a token that holds a string's last character, or part of a character, can complete it."""

    def __init__(self, pieces: Pieces, strings: Sequence[str], prompt_length: int) -> None:
        self._pieces, self._strings = pieces, strings
        self._endings = frozenset(string[-1] for string in strings) | {UNFINISHED}
        self._read = prompt_length  # the tokens up to here end on a whole character
        self._tail = ""  # as much of their text as could begin a string

    def is_complete(self, text: Sequence[int]) -> bool:
        """To be asked after each new token of `text`, which begins with the prompt."""
        if self._endings.isdisjoint(self._pieces[text[-1]]):
            return False
        tokenizer = self._pieces.tokenizer
        before = reading_context(tokenizer, text[: self._read])
        recent = self._tail + continuation(tokenizer, before, text[self._read :])
        if not recent.endswith(UNFINISHED):
            self._read, self._tail = len(text), recent[-max(map(len, self._strings)) :]
        return any(string in recent for string in self._strings)


def before_stop(text: str, strings: Sequence[str]) -> str:
    return text[: min((start for string in strings if (start := text.find(string)) >= 0), default=len(text))]


def result_text(tokenizer: Any | None, prompt: list[int], tokens: list[int], strings: Sequence[str]) -> str | None:
    """What a result's `text` holds."""
    return None if tokenizer is None else before_stop(continuation(tokenizer, prompt, tokens), strings)

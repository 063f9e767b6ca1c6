"""Guesses at the next tokens. A wrong guess costs time and never changes the text."""

from collections.abc import Sequence

LONGEST_NGRAM = 3


class NgramDrafter:
    """Prompt lookup for one sequence: proposes what followed the latest earlier occurrence of its last few tokens."""

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], int] = {}  # n-gram -> the index of the token that last followed it
        self._indexed = 0

    def propose(self, tokens: Sequence[int], count: int) -> list[int]:
        """Up to `count` tokens. From one call to the next, `tokens` may only grow."""
        for end in range(self._indexed, len(tokens)):
            for length in range(1, min(LONGEST_NGRAM, end) + 1):
                self._followers[tuple(tokens[end - length : end])] = end
        self._indexed = len(tokens)
        for length in range(LONGEST_NGRAM, 0, -1):
            if (start := self._followers.get(tuple(tokens[-length:]))) is not None:
                # A match near the end means that the text is repeating, so the draft carries the repetition on.
                return [tokens[start + i % (len(tokens) - start)] for i in range(count)]
        return []

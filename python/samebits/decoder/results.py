"""What the decoder gives back."""

from dataclasses import dataclass, field
from typing import Literal

StopReason = Literal["end", "stop", "length", "context", "cancelled", "error"]


@dataclass(frozen=True)
class Generation:
    """One sample of one prompt."""

    tokens: list[int]
    """The new tokens, with the end token, or the one that completed a stop string."""
    text: str | None
    """What they add to the prompt's text, without special tokens and a stop string; `None` without a tokenizer."""
    passes: int = field(compare=False)
    """The forward passes that gave tokens: `len(tokens)` without drafts. It may follow the timing, so `==` skips it."""
    stop_reason: StopReason
    """An end token, a stop string, `max_new_tokens`, the end of the model's context, `Stream.cancel`, or `error`."""
    logprobs: list[float]
    """Each new token's log-probability, with no filter and no penalty."""
    seed: int
    """With the same prompt and settings, it gives this result again."""
    prompt_tokens: list[int] = field(default_factory=list)
    top_logprobs: list[dict[int, float]] = field(default_factory=list)
    """If asked for: at each new token, the likeliest ids and their log-probabilities, best first."""
    error: str | None = None


class GenerationError(RuntimeError):
    """Some prompts failed. `results` holds every result, theirs too."""

    def __init__(self, message: str, results: list[Generation] | None = None) -> None:
        super().__init__(message)
        self.results = results or []

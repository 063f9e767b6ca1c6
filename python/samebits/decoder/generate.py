"""The greedy decoding loop, with or without drafts."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from samebits.decoder.drafters import NgramDrafter
from samebits.decoder.passes import PassRunner, Segment

# Prompt rows in one pass: enough to hide the weights' read, few enough to keep the activations small.
PREFILL_ROWS = 256

StopReason = Literal["end", "length", "context"]
OnToken = Callable[[int, int, Tensor], object]


@dataclass(frozen=True)
class Generation:
    """What `Decoder.generate` made of one prompt."""

    tokens: list[int]
    """The new tokens, with the end token if one came."""
    text: str | None
    """Those tokens without the special ones; `None` without a tokenizer."""
    passes: int
    """The forward passes that gave tokens. Without drafts it equals `len(tokens)`."""
    stop_reason: StopReason
    """An end token, `max_new_tokens`, or the end of the model's context."""


def accepted_tokens(draft: Sequence[int], picks: Sequence[int], end_tokens: Collection[int], budget: int) -> list[int]:
    """The tokens that a verify pass yields, where `picks[i]` is the model's choice after `draft[:i]`."""
    for count, pick in enumerate(picks, 1):
        if pick in end_tokens or count == budget or count > len(draft) or pick != draft[count - 1]:
            break
    return list(picks[:count])


class Request:
    """One prompt's progress."""

    def __init__(
        self, index: int, prompt: Sequence[int], budget: int, end_tokens: Collection[int], draft_tokens: int
    ) -> None:
        self.index = index
        self.new_tokens: list[int] = []
        self.passes = 0
        self._tokens = list(prompt)
        self._budget, self._end_tokens, self._draft_tokens = budget, end_tokens, draft_tokens
        self._cached = 0  # tokens whose keys are in the cache; a rejected draft's keys lie beyond, and are overwritten
        self._drafter = NgramDrafter()

    @property
    def ended(self) -> bool:
        return bool(self.new_tokens) and self.new_tokens[-1] in self._end_tokens

    @property
    def done(self) -> bool:
        return self.ended or len(self.new_tokens) == self._budget

    @property
    def prompt_rows_left(self) -> int:
        return 0 if self.done else len(self._tokens) - self._cached - 1

    def next_segment(self, prompt_rows: int) -> Segment:
        """The next `prompt_rows` of the prompt; and, if those finish it, the last token and a draft."""
        if self.done:
            return Segment()
        if prompt_rows < self.prompt_rows_left:
            return Segment(self._cached, self._tokens[self._cached : self._cached + prompt_rows])
        room = min(self._draft_tokens, self._budget - len(self.new_tokens) - 1)
        draft = self._drafter.propose(self._tokens, room) if room else []
        return Segment(self._cached, self._tokens[self._cached :] + draft, 1 + len(draft))

    def advance(self, segment: Segment, picks: Sequence[int]) -> list[int]:
        """Takes the result of `segment`, and returns the tokens that it yields."""
        if not picks:
            self._cached += len(segment.tokens)
            return []
        draft = segment.tokens[len(segment.tokens) - len(picks) + 1 :]
        accepted = accepted_tokens(draft, picks, self._end_tokens, self._budget - len(self.new_tokens))
        self._tokens += accepted
        self.new_tokens += accepted
        self._cached = len(self._tokens) - 1
        self.passes += 1
        return accepted


def decode(runner: PassRunner, requests: Sequence[Request], on_token: OnToken | None) -> None:
    """Runs up to `runner.batch` requests to their ends."""
    idle = [Segment()] * (runner.batch - len(requests))
    while not all(request.done for request in requests):
        segments, room = [], PREFILL_ROWS
        for request in requests:
            prompt_rows = min(request.prompt_rows_left, room)
            room -= prompt_rows
            segments.append(request.next_segment(prompt_rows))
        outputs = runner.run(segments + idle)
        picks, has_nan = outputs.picks.first.tolist(), outputs.picks.nan.tolist()

        first = 0
        for request, segment in zip(requests, segments, strict=True):
            for row, token in enumerate(request.advance(segment, picks[first : first + segment.logit_rows]), first):
                if has_nan[row]:
                    raise RuntimeError(
                        f"prompt {request.index} gave NaN logits: check the weights, or try a wider dtype"
                    )
                if on_token is not None:
                    on_token(request.index, token, outputs.logits[row])
            first += segment.logit_rows

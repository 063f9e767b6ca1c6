"""The host's side of decoding: it queues rounds, and hands out their tokens."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from samebits.decoder.drafters import Drafter, DraftModel, ModelDrafter, checked_proposal
from samebits.decoder.graphs import is_queued
from samebits.decoder.rounds import DeviceDrafter, Report, Rounds
from samebits.models.seeds import sampling_key

StopReason = Literal["end", "length", "context"]
OnToken = Callable[[int, int, Tensor], object]
DraftSource = Literal["ngram"] | DraftModel | Drafter | None


@dataclass(frozen=True)
class Generation:
    """What `Decoder.generate` made of one prompt."""

    tokens: list[int]
    """The new tokens, with the end token if one came."""
    text: str | None
    """What those tokens add to the prompt's text, without the special ones; `None` without a tokenizer."""
    passes: int
    """The forward passes that gave tokens. Without drafts it equals `len(tokens)`."""
    stop_reason: StopReason
    """An end token, `max_new_tokens`, or the end of the model's context."""
    logprobs: list[float]
    """Each new token's log-probability, at temperature 1 and unfiltered."""
    seed: int
    """With the same prompt and settings, it gives this result again."""


@dataclass
class Request:
    """One prompt's progress."""

    index: int
    prompt: list[int]
    budget: int
    seed: int
    end_tokens: Collection[int]
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    passes: int = 0

    @property
    def ended(self) -> bool:
        return bool(self.tokens) and self.tokens[-1] in self.end_tokens

    @property
    def room(self) -> int:
        """The most tokens that may still come."""
        return 0 if self.ended else self.budget - len(self.tokens)


def decode(
    rounds: Rounds, requests: Sequence[Request], draft: DraftSource, draft_tokens: int, on_token: OnToken | None
) -> None:
    """Runs up to a batch of requests to their ends."""
    drafter: DeviceDrafter = "ngram" if isinstance(draft, str) else None
    if isinstance(draft, DraftModel):
        drafter = rounds.model_drafter(draft)
    host_drafter = draft if isinstance(draft, Drafter) else None
    keys = [sampling_key(request.seed, request.prompt) for request in requests]
    rounds.state.load([r.prompt for r in requests], [r.budget for r in requests], keys)
    texts = [request.prompt[:-1] for request in requests]
    rounds.runner.prefill(texts)
    if isinstance(drafter, ModelDrafter):
        drafter.prefill(texts)

    # The next round is queued before the last one is read, so the GPU never waits for the host. A round gives each
    # running sequence a token at least, so the host knows which ones may still run after those that it has not read.
    depth = 2 if is_queued(rounds.runner.device) and host_drafter is None else 1
    unread: deque[Report] = deque()
    while True:
        while len(unread) < depth and (running := sum(request.room > len(unread) for request in requests)):
            if host_drafter is not None:
                vocab_size = rounds.runner.model.config.vocab_size
                rounds.set_drafts([_ask(host_drafter, request, draft_tokens, vocab_size) for request in requests])
            unread.append(rounds.start(running, drafter, draft_tokens, on_token is not None))
        if not unread:
            return
        _hand_out(unread.popleft(), requests, on_token)


def _ask(drafter: Drafter, request: Request, draft_tokens: int, vocab_size: int) -> list[int]:
    count = min(draft_tokens, request.room - 1)
    if count <= 0:
        return []
    return checked_proposal(drafter, request.index, request.prompt + request.tokens, count, vocab_size)


def _hand_out(report: Report, requests: Sequence[Request], on_token: OnToken | None) -> None:
    for request, gained in zip(requests, report.wait(), strict=False):
        request.passes += bool(gained.tokens)
        request.tokens += gained.tokens
        request.logprobs += gained.logprobs
        for row, token in enumerate(gained.tokens, gained.first_row):
            if token < 0:
                raise RuntimeError(
                    f"prompt {request.index} gave NaN logits, or no finite one: check the weights, or try a wider dtype"
                )
            if on_token is not None and report.logits is not None:
                on_token(request.index, token, report.logits[row])

"""Guesses at the next tokens. A wrong guess costs time and never changes the text."""

import operator
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from samebits.decoder.passes import PassRunner
from samebits.decoder.state import BatchState
from samebits.models.transformer import PassInputs, Transformer
from samebits.ops.candidate_head import candidate_head


@runtime_checkable
class Drafter(Protocol):
    """A drafter of your own, for `Decoder.generate`."""

    def propose(self, prompt_index: int, tokens: Sequence[int], count: int, /) -> Sequence[int]:
        """Up to `count` guesses at what follows `tokens`, which are that prompt and its new tokens so far."""


def checked_proposal(drafter: Drafter, index: int, tokens: Sequence[int], count: int, vocab_size: int) -> list[int]:
    proposal = drafter.propose(index, tuple(tokens), count)
    try:
        ids = [operator.index(token) for token in islice(proposal, count)]
    except TypeError:
        raise TypeError(f"the drafter needs to propose a flat list of token ids, got {proposal!r}") from None
    for token in ids:
        if not 0 <= token < vocab_size:
            raise ValueError(f"the drafter proposed the id {token}, outside the vocabulary of {vocab_size}")
    return ids


class Shortlist(NamedTuple):
    """A `CandidateHead`'s tensors. Graphs hold their addresses, so they must outlive any change to the module."""

    down: Tensor | None
    up: Tensor
    lm_head: Tensor
    up_scale: Tensor | None
    num_candidates: int


class DraftModel(NamedTuple):
    model: Transformer
    shortlist: Shortlist | None

    def is_same(self, other: "DraftModel") -> bool:
        ours, theirs = ((draft.model, *(draft.shortlist or ())) for draft in (self, other))
        return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


class ModelDrafter:
    """Drafts with a smaller model, on the device. It samples as the target does, with the same noise.

    Either vocabulary may be the longer. A token that only the target has is embedded as zeros, and one that only the
    draft model has is never drafted.
    """

    def __init__(self, draft: DraftModel, target: PassRunner, max_draft_tokens: int) -> None:
        self.draft, batch = draft, target.batch
        self.runner = PassRunner(draft.model, batch, target.capacity + max_draft_tokens, batch, target.graphs.arena)
        self._target_vocab_size = target.model.config.vocab_size
        self._one_row_each = torch.arange(batch + 1, dtype=torch.int32, device=self.runner.device)
        self._two_rows_each = 2 * self._one_row_each
        self._first_slots = self._one_row_each[:batch, None].long() * self.runner.capacity
        self._steps = torch.arange(-2, max_draft_tokens, device=self.runner.device)

    def prefill(self, texts: Sequence[Sequence[int]]) -> None:
        known = self.runner.model.config.vocab_size
        self.runner.prefill([[token if token < known else -1 for token in text] for text in texts])

    def write(self, state: BatchState, drafts: Tensor) -> None:
        """Fills `drafts [batch, count]`, a pass for each column."""
        positions = state.texts.lengths[:, None] + self._steps
        slots = (positions + self._first_slots).masked_fill_(positions < 0, -1)
        for step in range(drafts.shape[1]):
            drawn = positions[:, step + 2]
            if step == 0:
                # After a draft that was accepted whole, the last two tokens are both new to this model.
                tokens = state.texts.tokens.gather(1, positions[:, :2].clamp(min=0))
                if (known := self.runner.model.config.vocab_size) < self._target_vocab_size:
                    tokens.masked_fill_(tokens >= known, -1)
                rows = (tokens.flatten(), positions[:, :2].flatten(), slots[:, :2].flatten(), self._two_rows_each)
            else:
                rows = (drafts[:, step - 1], positions[:, step + 1], slots[:, step + 1], self._one_row_each)
            hidden = self.runner.model.forward(PassInputs(*rows, seq_lens=drawn), self.runner.cache)
            ids, logits = self._score(hidden[1::2] if step == 0 else hidden)
            state.sample(logits, state.seeds, drawn, ids, drafts[:, step])

    def _score(self, hidden: Tensor) -> tuple[Tensor | None, Tensor]:
        limit = self._target_vocab_size
        if (head := self.draft.shortlist) is None:
            return None, self.runner.model.head(hidden, self.runner.logits[: len(hidden)])[:, :limit]
        ids, scores = candidate_head(
            hidden, head.down, head.up, head.lm_head, head.num_candidates, up_scale=head.up_scale
        )
        return (ids.masked_fill_(ids >= limit, -1) if len(head.lm_head) > limit else ids), scores

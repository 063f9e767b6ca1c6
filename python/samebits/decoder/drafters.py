"""Guesses at the next tokens. A wrong guess costs time and never changes the text."""

import math
import operator
from collections.abc import Sequence
from itertools import islice
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from samebits.decoder.state import DeviceState, Model
from samebits.models.blocks import CacheSize, LayerCache
from samebits.models.transformer import Transformer
from samebits.ops.candidate_head import candidate_head
from samebits.ops.library import dtype_name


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
    is_self: bool = False
    """Whether it is the target's int4 copy, which has no cache of its own."""

    def is_same(self, other: "DraftModel") -> bool:
        ours, theirs = ((draft.model, *(draft.shortlist or ())) for draft in (self, other))
        return len(ours) == len(theirs) and all(map(operator.is_, ours, theirs))


class SelfDraft(NamedTuple):
    """Stands for the target's int4 copy, until a call has the target in hand."""

    shortlist: Shortlist | None


DraftSource = Literal["ngram"] | SelfDraft | DraftModel | Drafter | None


def checked_shortlist(head: Any, lm_head: Tensor) -> Shortlist:
    if not hasattr(head, "num_candidates"):
        raise TypeError(f"draft_head needs to be a CandidateHead, got {type(head).__name__}")
    needed, got = (f"{list(m.shape)}, {dtype_name(m.dtype)}, {m.device}" for m in (lm_head, head.lm_head))
    if needed != got:
        raise ValueError(
            f"draft_head needs to be made from the drafting model's lm_head ({needed}), got one for another ({got})"
        )
    return Shortlist(head.down, head.up, head.lm_head, head.up_scale, head.num_candidates)


def require_same_meanings(target_tokenizer: Any, draft_tokenizer: Any) -> None:
    ours = {token: name for name, token in target_tokenizer.get_vocab().items()}
    theirs = {token: name for name, token in draft_tokenizer.get_vocab().items()}
    if differing := [token for token, name in theirs.items() if ours.get(token, name) != name]:
        token = min(differing)
        raise ValueError(
            f"draft needs the target's vocabulary, but its tokenizer gives the ids other meanings: {token} is "
            f"{theirs[token]!r} there and {ours[token]!r} here"
        )


class ModelDrafter:
    """Drafts with a cheaper model, on the device. It samples as the target does, with the same noise.

    The target's own copy uses the target's cache, where the verify pass then writes over every key that it left.
    It changes none of the target's states, and keeps its tokens beside them, as the verify pass does with a draft.
    Another model's cache has the target's pages, so it is shared and evicted with them. Either vocabulary may be the
    longer. A token that only the target has is embedded as zeros, and one that only the draft model has is not drafted.
    """

    def __init__(
        self, draft: DraftModel, target_cache: list[LayerCache], size: CacheSize, target_vocab_size: int
    ) -> None:
        self.draft, self._target_vocab_size = draft, target_vocab_size
        self._cache = target_cache if draft.is_self else draft.model.new_cache(size)

    def write(self, state: DeviceState, drafts: Tensor, tree: bool, chunk_rows: int | None, penalizes: bool) -> None:
        """Fills `drafts [entries, count]`, a pass for each column, and with `tree` as many of the state's leaves.

        Args:
            chunk_rows: the rows of a round with chunks, which a model with its own cache has to run too.
        """
        model, entries, is_self = self.draft.model, len(drafts), self.draft.is_self
        whose, offsets = Model.ON_TARGETS_CACHE if is_self else Model.WITH_OWN_CACHE, drafts.new_empty(entries + 1)
        for step in range(drafts.shape[1]):
            catches_up = step == 0 and not is_self
            rows = (chunk_rows or 2 * entries) if catches_up else entries
            inputs, draws = state.pack(whose, drafts[:, :step], 0, rows, entries, offsets, model.has_states)
            if chunk_rows is None and not catches_up:
                inputs = inputs._replace(wanted=None, row_offsets=None)
            if model.config.vocab_size < self._target_vocab_size:
                inputs.tokens.masked_fill_(inputs.tokens >= model.config.vocab_size, -1)
            ids, logits = self._score(model.forward(inputs, self._cache))
            if penalizes and ids is None:
                logits = draws.penalized(logits, state.texts)
            draws.sample(logits, ids, drafts[:, step])
            if tree:
                best = drafts[:, step, None]
                if ids is None:
                    logits.scatter_(1, best.clamp(min=0).long(), -math.inf)
                else:
                    ids.masked_fill_(ids == best, -1)
                draws.sample(logits, ids, state.leaves[:entries, step])
        if is_self and chunk_rows is not None:  # it had no keys for a prompt that ends in this round
            drafts.masked_fill_(state.entries[:entries, 1:2] >= 0, -1)

    def _score(self, hidden: Tensor) -> tuple[Tensor | None, Tensor]:
        limit = self._target_vocab_size
        if (head := self.draft.shortlist) is None:
            return None, self.draft.model.head(hidden)[:, :limit]
        ids, scores = candidate_head(
            hidden, head.down, head.up, head.lm_head, head.num_candidates, up_scale=head.up_scale
        )
        if len(head.lm_head) > limit:
            ids.masked_fill_(ids >= limit, -1)
        return ids, self.draft.model.capped(scores)

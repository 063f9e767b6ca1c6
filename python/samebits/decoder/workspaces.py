"""The caches and graphs that calls hand on to later calls."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from samebits.decoder.capture import Arena
from samebits.decoder.drafters import DraftModel
from samebits.decoder.graphs import on_present_stream
from samebits.decoder.memory import free_bytes, share_for_cache
from samebits.decoder.pages import PAGE_SIZE, pages_for
from samebits.decoder.requests import Task
from samebits.decoder.rounds import Rounds, Size
from samebits.models.blocks import CacheSize
from samebits.models.sources import finish_queued_work
from samebits.models.transformer import Transformer

# The logits themselves, `on_token`'s copy for each unread round, and float32 ones for penalties.
_BYTES_FOR_A_LOGIT = 12


@dataclass
class _Workspace:
    arena: Arena
    rounds: Rounds | None = None
    asked_pages: int = 0
    """It has fewer if memory was short."""


class Workspaces:
    """A call takes one for itself, so calls may overlap: from several threads, or from inside a callback."""

    def __init__(self, cache_tokens: int | None) -> None:
        self._cache_tokens = cache_tokens
        self._idle: list[_Workspace] = []

    def __reduce__(self) -> tuple[object, ...]:
        """A copy starts empty: graphs hold the original's addresses."""
        return Workspaces, (self._cache_tokens,)

    def release(self) -> None:
        self._idle.clear()

    @contextmanager
    def take(
        self, model: Transformer, draft: DraftModel | None, size: Size, pages: int, longest: Task
    ) -> Iterator[Rounds]:
        """The last call's, grown if need be. It goes back with no work queued, so the next call may use any stream.

        It has `pages`, or as many as there may be, which have to be enough for the `longest` task.
        """
        device = model.embedding.device
        if self._cache_tokens is not None:
            pages = min(pages, pages_for(self._cache_tokens))
            _require_fit(longest, pages, f"cache_tokens is {self._cache_tokens}")
        try:
            space = self._idle.pop()
        except IndexError:
            space = _Workspace(Arena(device))
        own_stream = on_present_stream(device)
        try:
            self._prepare(space, model, draft, size, pages, longest)
            assert space.rounds is not None
            yield space.rounds
        except (Exception, KeyboardInterrupt):
            space.rounds = None  # it may be half updated, or the error may be for want of memory
            raise
        finally:
            with own_stream():
                finish_queued_work(device)
            self._idle.append(space)

    def _prepare(
        self, space: _Workspace, model: Transformer, draft: DraftModel | None, size: Size, pages: int, longest: Task
    ) -> None:
        if (held := space.rounds) is not None and held.model is model:
            size, pages = Size(*map(max, size, held.size)), max(pages, space.asked_pages)
            drafts = draft is None or (held.drafter is not None and held.drafter.draft.is_same(draft))
            if (
                drafts
                and (size, pages) == (held.size, space.asked_pages)
                and pages_for(longest.limit - 1) <= held.pages
            ):
                return
        held = space.rounds = None  # frees the old cache before the new one is made
        space.asked_pages = pages
        models = [model, *([draft.model] if draft and not draft.is_self else [])]
        page_bytes, slot_bytes = (
            sum(each.cache_bytes(CacheSize(count, PAGE_SIZE, 1 - count, size.draft_tokens)) for each in models)
            for count in (1, 0)
        )
        slots, device = size.places, model.embedding.device
        if self._cache_tokens is None or slot_bytes:
            free = free_bytes(device)
            share = share_for_cache(device, free - size.logit_rows * model.config.vocab_size * _BYTES_FOR_A_LOGIT)
            if slot_bytes:  # states leave the keys half the memory, if those can use it
                slots = max(min(slots, max(share // 2, share - pages * page_bytes) // slot_bytes), 1)
            if self._cache_tokens is None and page_bytes:
                why = f"{free / 1e6:,.0f} MB are free, and a token takes {page_bytes // PAGE_SIZE:,} bytes"
                _require_fit(longest, (free - slots * slot_bytes) // page_bytes, why)
                pages = max(min(pages, (share - slots * slot_bytes) // page_bytes), pages_for(longest.limit - 1))
        with torch.inference_mode():
            space.rounds = Rounds(
                model, draft, size, CacheSize(pages, PAGE_SIZE, slots, size.draft_tokens), space.arena
            )


def _require_fit(task: Task, pages: int, why: str) -> None:
    if pages_for(task.limit - 1) > pages:
        new = task.limit - task.prompt_length
        parts = f"{task.prompt_length} tokens and up to {new} new ones" if task.scored is None else "its tokens"
        raise ValueError(
            f"{task.name} cannot fit: with {parts} it needs a cache of {task.limit - 1} tokens, but there is room for "
            f"{max(pages, 0) * PAGE_SIZE}, since {why}"
        )

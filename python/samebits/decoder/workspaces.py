"""The caches and graphs that calls hand on to later calls."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from samebits.decoder.capture import Arena
from samebits.decoder.passes import PassRunner
from samebits.decoder.rounds import Rounds
from samebits.models.sources import finish_queued_work
from samebits.models.transformer import Transformer

_CAPACITY_STEP = 64  # so that calls of similar lengths reuse one cache and its graphs


class Workspaces:
    """A call takes one for itself, so calls may overlap: from several threads, or from inside a callback."""

    def __init__(self) -> None:
        self._idle: list[tuple[Arena, Rounds | None]] = []

    def __reduce__(self) -> tuple[object, ...]:
        """A copy starts empty: graphs hold the original's addresses."""
        return Workspaces, ()

    @contextmanager
    def take(self, model: Transformer, batch: int, capacity: int, logit_rows: int) -> Iterator[Rounds]:
        """The last call's, grown if need be. It goes back with no work queued, so the next call may use any stream."""
        device = model.weights.embedding.device
        try:
            arena, rounds = self._idle.pop()
        except IndexError:
            arena, rounds = Arena(device), None
        size = (batch, -(-capacity // _CAPACITY_STEP) * _CAPACITY_STEP, logit_rows)
        if rounds is not None:
            held = (rounds.runner.batch, rounds.runner.capacity, rounds.runner.max_logit_rows)
            if held[0] == batch:
                size = (batch, max(size[1], held[1]), max(size[2], held[2]))
            if size != held or rounds.runner.model is not model:
                rounds = None  # frees the old cache before the new one is made
        kept = None  # after an error, which may be for want of memory
        try:
            with torch.inference_mode():
                rounds = rounds or Rounds(PassRunner(model, *size, arena))
                yield rounds
            kept = rounds
        finally:
            finish_queued_work(device)
            self._idle.append((arena, kept))

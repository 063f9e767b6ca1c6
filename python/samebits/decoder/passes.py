"""Runs forward passes whose rows the host chooses, over a fixed cache."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from samebits.decoder.capture import Arena
from samebits.decoder.graphs import Graphs, padded_rows
from samebits.models.transformer import PassInputs, Transformer
from samebits.ops.rows import embed

# Prompt rows in one pass: enough to fill a large GPU with tiles, few enough to keep the activations small.
PREFILL_ROWS = 1024


class Segment(NamedTuple):
    """One sequence's rows in a pass."""

    start: int = 0
    """The position of the first row; the keys before it are in the cache."""
    tokens: Sequence[int] = ()
    logit_rows: int = 0
    """How many of the last rows need logits."""


class PassRunner:
    """Owns a cache for `batch` sequences, room for logits, and the graphs that use them."""

    def __init__(
        self, model: Transformer, batch: int, capacity: int, max_logit_rows: int, arena: Arena | None = None
    ) -> None:
        self.model, self.batch, self.capacity, self.max_logit_rows = model, batch, capacity, max_logit_rows
        self.cache = model.new_cache(batch, capacity)
        self.device = self.cache.device
        self.logits = self.cache.new_empty((padded_rows(self.device, max_logit_rows), model.config.vocab_size))
        self.graphs = Graphs(self.device, arena or Arena(self.device))
        most_rows = max(PREFILL_ROWS, len(self.logits))
        self._indices = self.cache.new_empty(4 * most_rows + 2 * batch + 1, dtype=torch.int32)

    def run(self, segments: Sequence[Segment]) -> Tensor:
        """The wanted rows' logits, which the next pass overwrites. `segments` has an entry for each sequence."""
        wanted = sum(segment.logit_rows for segment in segments)
        rows = padded_rows(self.device, sum(len(segment.tokens) for segment in segments))
        shape = rows, padded_rows(self.device, wanted)
        indices = self._pack(segments, *shape)
        self._indices[: len(indices)].copy_(indices, non_blocking=True)
        self.graphs.run(shape, lambda: self._forward(*shape))
        return self.logits[:wanted]

    def prefill(self, texts: Sequence[Sequence[int]]) -> None:
        """Caches the keys of the first sequences' tokens, from position 0."""
        segments, room = [Segment()] * self.batch, PREFILL_ROWS
        for sequence, text in enumerate(texts):
            start = 0
            while start < len(text):
                chunk = text[start : start + room]
                segments[sequence] = Segment(start, chunk)
                start, room = start + len(chunk), room - len(chunk)
                if room == 0:
                    self.run(segments)
                    segments, room = [Segment()] * self.batch, PREFILL_ROWS
        if room < PREFILL_ROWS:
            self.run(segments)

    def _pack(self, segments: Sequence[Segment], rows: int, logit_rows: int) -> Tensor:
        """The fields of `PassInputs` and the wanted rows, end to end, so that they reach the device in one copy."""

        def padded(runs: Sequence[Sequence[int]], length: int) -> list[int]:
            values = list(chain.from_iterable(runs))
            return values + [-1] * (length - len(values))

        spans = [range(segment.start, segment.start + len(segment.tokens)) for segment in segments]
        ends = list(accumulate(map(len, spans)))
        fields = (
            padded([segment.tokens for segment in segments], rows),
            padded(spans, rows),
            padded([[b * self.capacity + position for position in span] for b, span in enumerate(spans)], rows),
            [0, *ends],
            [span.stop for span in spans],
            padded([range(end - s.logit_rows, end) for s, end in zip(segments, ends, strict=True)], logit_rows),
        )
        return torch.tensor(list(chain.from_iterable(fields)), dtype=torch.int32, device="cpu")

    def _forward(self, rows: int, logit_rows: int) -> None:
        sizes = [rows, rows, rows, self.batch + 1, self.batch, logit_rows]
        *inputs, wanted = self._indices[: sum(sizes)].split(sizes)
        hidden = self.model.forward(PassInputs(*inputs), self.cache)
        self.model.head(embed(hidden, wanted), self.logits[:logit_rows])

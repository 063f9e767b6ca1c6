"""Runs forward passes over a fixed cache: on a GPU, each as one replay of a CUDA graph."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from samebits._sampling import RowPick, select
from samebits.decoder.model import PassInputs, Transformer


class Segment(NamedTuple):
    """One sequence's rows in a pass."""

    start: int = 0
    """The position of the first row; the keys before it are in the cache."""
    tokens: Sequence[int] = ()
    logit_rows: int = 0
    """How many of the last rows need logits."""


class PassOutputs(NamedTuple):
    """For the wanted rows, in order. The next pass may overwrite them."""

    logits: Tensor
    picks: RowPick


class _Graph(NamedTuple):
    graph: "torch.cuda.CUDAGraph"
    indices: Tensor
    picks: RowPick


@cache
def _capture_stream(device: torch.device) -> "torch.cuda.Stream":
    """One for each GPU: torch's default stays on the first GPU, and memory is reused only within a stream."""
    return torch.cuda.Stream(device)


class PassRunner:
    """Owns a cache for `batch` sequences, and the graphs that use it."""

    def __init__(self, model: Transformer, batch: int, capacity: int, max_logit_rows: int) -> None:
        self.batch, self.capacity, self.max_logit_rows = batch, capacity, max_logit_rows
        self._model = model
        self._cache = model.new_cache(batch, capacity)
        self._logits = self._cache.new_empty((self._padded(max_logit_rows), model.config.vocab_size))
        self._graphs: dict[tuple[int, int], _Graph] = {}

    def run(self, segments: Sequence[Segment]) -> PassOutputs:
        """`segments` has one entry for each sequence of the batch."""
        wanted = sum(segment.logit_rows for segment in segments)
        shape = self._padded(sum(len(segment.tokens) for segment in segments)), self._padded(wanted)
        indices = self._pack(segments, *shape)
        picks = self._replay(indices, shape) if self._cache.is_cuda else self._forward(indices, *shape)
        return PassOutputs(self._logits[:wanted], RowPick(*(field[:wanted] for field in picks)))

    def _padded(self, rows: int) -> int:
        """Few row counts mean few graphs, and padding changes no bits."""
        if not self._cache.is_cuda or rows == 0:
            return rows
        return 1 << (rows - 1).bit_length() if rows <= 64 else -(-rows // 64) * 64

    def _pack(self, segments: Sequence[Segment], rows: int, logit_rows: int) -> Tensor:
        """The fields of `PassInputs` end to end, so that they reach the device in one copy."""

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

    def _forward(self, indices: Tensor, rows: int, logit_rows: int) -> RowPick:
        inputs = PassInputs(*indices.split([rows, rows, rows, self.batch + 1, self.batch, logit_rows]))
        self._model.forward(inputs, self._cache, self._logits[:logit_rows])
        return select(self._logits[:logit_rows])

    def _replay(self, indices: Tensor, shape: tuple[int, int]) -> RowPick:
        with torch.cuda.device(self._cache.device):
            if shape not in self._graphs:
                self._graphs[shape] = self._capture(indices.to(self._cache.device), shape)
            captured = self._graphs[shape]
            captured.indices.copy_(indices, non_blocking=True)
            captured.graph.replay()
        return captured.picks

    def _capture(self, indices: Tensor, shape: tuple[int, int]) -> _Graph:
        # cuBLAS, which the other linear modes use, cannot set itself up during a capture. A pass may run twice.
        self._forward(indices, *shape)
        # Passes never overlap, so all graphs keep their intermediates in the first one's memory.
        pool = next((captured.graph.pool() for captured in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(
            graph, pool=pool, stream=_capture_stream(self._cache.device), capture_error_mode="thread_local"
        ):
            picks = self._forward(indices, *shape)
        return _Graph(graph, indices, picks)

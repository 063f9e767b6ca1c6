"""What the inputs of attention and of MLA share: their memory and pages, and how kernels are checked and timed."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import ClassVar

import torch
from torch import Tensor

from attention_peers import REFUSALS, first_line
from drawn import AttentionCall
from timing import captured, input_sets, require_close

Run = Callable[[int], Tensor]
"""Takes the number of a set of inputs, and gives `[rows, Hq, D]` or `[B, n, Hq, D]`."""

Peers = Mapping[str, Mapping[str, Callable[[AttentionCall, Tensor, int], Callable[..., Tensor]]]]
"""Each peer's forms, by name. A form is made for a call, its block table and its page size."""

LONG_CALL_US = 500


class CheckedInputs(ABC):
    """Sets of inputs for one call, on which kernels are checked and timed."""

    def __init__(self, sets: int) -> None:
        self.sets = sets
        self._first_result: Tensor | None = None

    def checked(self, name: str, run: Run) -> Run:
        """Returns `run`, if a few of its rows match float32 attention and all match the first result that did."""
        got = run(0).flatten(0, -3)
        rows, want = self._sample
        require_rows_close(name, got[rows], want)
        if self._first_result is None:
            self._first_result = got
        require_rows_close(name, got, self._first_result)
        return run

    def times(self, runs: Mapping[str, Callable[[int], object]]) -> dict[str, float]:
        """Microseconds a call, by the method of `timing.graph_us`, but with the graphs' replays taking turns.

        A long call needs fewer replays. One that is also far behind the fastest keeps the time of a plain launch.
        """
        times = {name: launch_us(run, self.sets) for name, run in runs.items()}
        fastest, calls = min(times.values()), max(self.sets, 8)
        close = [name for name, time in times.items() if time <= max(LONG_CALL_US, 1.5 * fastest)]
        graphs = {name: captured(runs[name], calls, self.sets) for name in close}
        warm_ups, replays = (1, 3) if fastest > LONG_CALL_US else (2, 9)
        spans = spans_us([graph.replay for graph in graphs.values()] * (warm_ups + replays))
        for place, name in enumerate(graphs):
            times[name] = statistics.median(spans[place :: len(graphs)][warm_ups:]) / calls
        return times

    @cached_property
    def _sample(self) -> tuple[list[int], Tensor]:
        return self._expected()

    @abstractmethod
    def _expected(self) -> tuple[list[int], Tensor]:
        """The numbers of a few rows, and their float32 attention in set 0."""


class PagedInputs(CheckedInputs):
    """Sets of `q [rows, Hq, D]` and of paged caches, with one block table.

    They are windows onto one random buffer, which every call shares and none may write to.
    """

    PAGE: ClassVar[int]
    PEERS: ClassVar[Peers]
    _buffer = torch.empty(0, device="cpu")

    def __init__(self, call: AttentionCall, caches: int, scale: float, shuffled: bool = True) -> None:
        self.call, self.scale = call, scale
        self._rows, self._keys = map(list, zip(*call.requests, strict=True))
        self._row_starts = list(accumulate(self._rows, initial=0))
        self._pages = [-(-keys // self.PAGE) for keys in self._keys]
        pages = torch.arange(sum(self._pages), dtype=torch.int32, device="cpu")
        if shuffled:
            pages = pages[torch.randperm(len(pages), generator=torch.Generator().manual_seed(0), device="cpu")]
        self.block_table = torch.nn.utils.rnn.pad_sequence(pages.split(self._pages), batch_first=True).to("cuda")

        q_size = torch.Size([sum(self._rows), call.q_heads, call.head_dim])
        caches_size = torch.Size([caches, len(pages), self.PAGE, call.kv_heads, call.head_dim])
        super().__init__(input_sets(2 * (q_size.numel() + caches_size.numel())))
        counts = [self.sets * caches_size.numel(), self.sets * q_size.numel()]
        if len(PagedInputs._buffer) < sum(counts):
            PagedInputs._buffer = torch.randn(1 << sum(counts).bit_length(), device="cuda", dtype=torch.bfloat16)
        stored, q = PagedInputs._buffer[: sum(counts)].split(counts)
        self._caches, self._q = stored.view(self.sets, *caches_size), q.view(self.sets, *q_size)

    @abstractmethod
    def __getitem__(self, index: int) -> tuple[Tensor, ...]:
        """A set's `q` and caches, as the peers take them."""

    def peers(self, names: Iterable[str] | None = None) -> dict[str, Run]:
        """The peers' forms, planned and checked. One that refuses the call, or is wrong, is reported and left out."""
        runs = {}
        for name in self.PEERS if names is None else names:
            for form, make in self.PEERS[name].items():
                try:
                    runs[form] = self.checked(form, partial(self._call, make(self.call, self.block_table, self.PAGE)))
                except (*REFUSALS, AssertionError) as error:
                    print(f"# {form} is left out: {first_line(error)}", flush=True)
        return runs

    def _call(self, kernel: Callable[..., Tensor], index: int) -> Tensor:
        return kernel(*self[index])

    @abstractmethod
    def _keys_and_values(self) -> tuple[Tensor, Tensor]:
        """Of set 0, each `[pages, page size, Hkv, columns]`."""

    def _expected(self) -> tuple[list[int], Tensor]:
        """The first and last rows of the first, last and longest requests."""
        q, (k, v) = self._q[0], self._keys_and_values()
        rows, outs = [], []
        for request in {0, len(self._keys) - 1, self._keys.index(max(self._keys))}:
            first, end = self._row_starts[request : request + 2]
            pages = self.block_table[request, : self._pages[request]]
            keys, values = (cache[pages].flatten(0, 1).float() for cache in (k, v))
            for row in {first, end - 1}:
                seen = self._keys[request] - (end - 1 - row)
                scores = torch.einsum("hgd,lhd->hgl", q[row].float().unflatten(0, (k.shape[2], -1)), keys[:seen])
                weights = (scores * self.scale).softmax(-1)
                outs.append(torch.einsum("hgl,lhd->hgd", weights, values[:seen]).flatten(0, 1))
                rows.append(row)
        return rows, torch.stack(outs)


def require_rows_close(name: str, got: Tensor, want: Tensor) -> None:
    """Judges by the worst row, since rows with many keys have small outputs, which a norm of all would overlook."""
    sizes = [torch.linalg.vector_norm(x, dim=(1, 2), dtype=torch.float32) for x in (got - want, want)]
    worst = int((sizes[0] / sizes[1]).argmax())
    require_close(name, got[worst], want[worst])


def spans_us(steps: Iterable[Callable[[], object]]) -> list[float]:
    """The GPU's time for each step. The host does not wait between them."""
    marks = [torch.cuda.Event(enable_timing=True)]
    marks[0].record()
    for step in steps:
        step()
        marks.append(torch.cuda.Event(enable_timing=True))
        marks[-1].record()
    marks[-1].synchronize()
    return [1e3 * start.elapsed_time(stop) for start, stop in pairwise(marks)]


def launch_us(run: Callable[[int], object], sets: int) -> float:
    """The least of three calls with no graph. It is too high for a call that takes the GPU less than the host."""
    return min(spans_us(partial(run, index % sets) for index in range(3)))

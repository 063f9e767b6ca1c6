"""Time and memory at the usual size, and at ten times the keys, the batch or the vocabulary, in bfloat16.

`time_ratio` and `memory_ratio` are over the usual size, so 10 or less is growth in line with the work. `extra_kb` is
the most that one call holds beyond its inputs: its results and its workspace.
"""

import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

import samebits
from harness import Benchmark, Case, Row
from timing import graph_us, input_sets, machine

GROWTH = 10
HIDDEN, RANK = 2048, 256
_CPU_SETS = 2


class Call(NamedTuple):
    """One set of inputs, ready to run."""

    run: Callable[[], object]
    bytes_read: int
    workspace_bytes: int = 0


def normal(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16).normal_(0, 0.1)


def attention(batch: int, keys: int) -> Call:
    q, k, v = normal(batch, 32, 1, 128), normal(batch, 8, keys, 128), normal(batch, 8, keys, 128)
    plan = samebits.plan_attention(batch, 1, 32, 8, 128, keys, device=q.device)
    return Call(partial(samebits.attention, q, k, v), k.nbytes + v.nbytes, plan.workspace_bytes)


def mla_attention(batch: int, keys: int) -> Call:
    q, cache = normal(batch, 16, 1, 576), normal(batch, keys, 576)
    plan = samebits.plan_mla_attention(batch, 1, 16, keys, device=q.device)
    return Call(partial(samebits.mla_attention, q, cache, scale=192**-0.5), cache.nbytes, plan.workspace_bytes)


def linear(batch: int, vocabulary: int) -> Call:
    head = normal(vocabulary, HIDDEN)
    return Call(partial(samebits.linear, normal(batch, HIDDEN), head), head.nbytes)


def sample(batch: int, vocabulary: int) -> Call:
    logits, seeds = normal(batch, vocabulary) * 20, torch.arange(batch)
    return Call(partial(samebits.sample, logits, seeds, seeds, top_p=0.9), logits.nbytes)


def candidate_head(batch: int, vocabulary: int) -> Call:
    hidden, down, up = normal(batch, HIDDEN), normal(RANK, HIDDEN), normal(vocabulary, RANK)
    head = normal(1, HIDDEN).expand(vocabulary, -1).contiguous()  # a call reads only its candidates' rows
    plan = samebits.plan_candidate_head(batch, HIDDEN, vocabulary, RANK, 64, device=hidden.device)
    return Call(partial(samebits.candidate_head, hidden, down, up, head, 64), up.nbytes, plan.workspace_bytes)


def usual_sizes(device: torch.device) -> dict[Callable[..., Call], dict[str, int]]:
    """Ten times the candidate head's vocabulary must be within its limit of 2^20."""
    batch, keys, vocabulary = (8, 8192, 100_000) if device.type == "cuda" else (2, 512, 2000)
    caches, heads = {"batch": batch, "keys": keys}, {"batch": batch, "vocabulary": vocabulary}
    return {attention: caches, mla_attention: caches, linear: heads, sample: heads, candidate_head: heads}


def cpu_us(calls: list[Call]) -> float:
    times = []
    for call in calls * 5:
        start = time.perf_counter()
        call.run()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def extra_bytes(call: Call, device: torch.device) -> int:
    """The peak of torch's allocator during the call, over what it held before."""
    if device.type == "cuda":
        gc.collect()  # or tensors that it frees during the call would hide the call's own
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call.run()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    with torch.autograd.profiler.profile(profile_memory=True) as profile:  # the CPU's allocator keeps no statistics
        call.run()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes: list[int] = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return max(itertools.accumulate(changes))


def measure(make: Callable[[], Call], device: torch.device) -> dict[str, float]:
    first = make()
    sets = input_sets(first.bytes_read) if device.type == "cuda" else _CPU_SETS
    calls = [first, *(make() for _ in range(sets - 1))]
    us = graph_us(lambda index: calls[index].run(), sets) if device.type == "cuda" else cpu_us(calls)
    return {"us": us, "extra_kb": extra_bytes(first, device) / 1e3, "workspace_kb": first.workspace_bytes / 1e3}


def cases(device: torch.device) -> Iterator[Case]:
    usual = usual_sizes(device)

    def sizes(op: Callable[..., Call], grown: str) -> dict[str, int]:
        return {name: size * (GROWTH if name == grown else 1) for name, size in usual[op].items()}

    @cache
    def figures(op: Callable[..., Call], grown: str) -> dict[str, float]:
        return measure(partial(op, **sizes(op, grown)), device)

    def row(op: Callable[..., Call], grown: str) -> Row:
        base, own = figures(op, "nothing"), figures(op, grown)
        ratios = {"time_ratio": own["us"] / base["us"], "memory_ratio": own["extra_kb"] / base["extra_kb"]}
        return {**dict.fromkeys(("batch", "keys", "vocabulary"), ""), **sizes(op, grown), **own, **ratios}

    for op, names in usual.items():
        for grown in ("nothing", *names):
            yield Case({"op": op.__name__, "grown": grown}, partial(row, op, grown))


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="the CPU runs smaller sizes, on one thread"
    )
    arguments = benchmark.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)  # or the larger sizes would get more cores
    with torch.device(arguments.device) as device:
        benchmark.run(cases(device), arguments, partial(machine, device="CPU" if device.type == "cpu" else ""))


if __name__ == "__main__":
    main()

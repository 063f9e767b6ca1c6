"""The method behind every figure."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping

import torch


def input_sets(nbytes: int) -> int:
    """How many sets of inputs total 300 MB, so that no call finds its own in L2."""
    return max(2, min(256, -(-300_000_000 // nbytes)))


def captured(run: Callable[[int], object], calls: int, sets: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(calls):
            run(index % sets)
    return graph


def graph_us(call: Callable[[int], object], sets: int, replays: int = 9) -> float:
    """Microseconds a call: the median replay of one CUDA graph that holds 8 or more calls over the input sets."""
    calls = max(sets, 8)
    call(0)
    torch.cuda.synchronize()
    graph = captured(call, calls, sets)
    times = []
    for _ in range(replays + 2):
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        times.append(start.elapsed_time(stop) * 1e3 / calls)
    return statistics.median(times[2:])


def in_turns(**timers: Callable[[], float]) -> dict[str, float]:
    """The median of three rounds for each, since a card that reaches its power limit slows whichever runs later."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(3)]
    return {name: statistics.median(times[name] for times in rounds) for name in timers}


def interleaved_ms(calls: Mapping[str, Callable[[int], object]], seconds: float) -> dict[str, float]:
    """Each call's median. They take turns for 5 rounds or more, each with the next number to pick its inputs by."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    numbers, deadline = itertools.count(), time.perf_counter() + seconds
    for rounds in itertools.count():
        if rounds > 5 and time.perf_counter() > deadline:
            break
        for name, call in calls.items():
            start = time.perf_counter()
            call(next(numbers))
            times[name].append(time.perf_counter() - start)
    return {name: 1e3 * statistics.median(values[1:]) for name, values in times.items()}


def read_floor_us(nbytes: float) -> float:
    """The time of a kernel that only reads as many bytes: a fit on an H200, or else on an H100."""
    on_h200 = torch.cuda.is_available() and "H200" in torch.cuda.get_device_name()
    return 1.5 + nbytes / (4.59e6 if on_h200 else 3.11e6)


def require_close(name: str, got: torch.Tensor, want: torch.Tensor, tolerance: float = 2e-2) -> None:
    """A wrong result has no time."""
    error = float((got.float() - want.float()).norm() / want.float().norm())
    if not error < tolerance:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.3g}")


def machine(*versions: str, device: str = "") -> str:
    """The first line of a results file: the card, or else `device`, and the versions that matter."""
    card = device or (torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU")
    return "; ".join([card, f"torch {torch.__version__}", *versions])

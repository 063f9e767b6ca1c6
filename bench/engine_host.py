"""Whether the engine's host side shows: how busy the GPU is, and how time and memory grow with the prompts.

The model is bench/engine.py's. Busy time is the time inside rounds' graphs, by CUDA events, so the copies around them
count as idle. It is set against the whole call, whose graphs an earlier call has captured.
"""

import random
import time
import tracemalloc
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch

from engine import random_decoder, random_prompt
from harness import Benchmark, Case, Row
from samebits.decoder.capture import Graph
from timing import machine

SAMPLED = {"temperature": 0.8, "top_p": 0.95, "repetition_penalty": 1.1, "top_logprobs": 5}
decoder = cache(random_decoder)


def measure(prompts: int, prompt_tokens: int, new_tokens: int, settings: dict[str, Any]) -> Row:
    """Lengths are drawn between half of these and one and a half times them."""
    rng, events, replay = random.Random(0), [], Graph.replay
    texts = [random_prompt(rng, rng.randint(prompt_tokens // 2, prompt_tokens * 3 // 2)) for _ in range(prompts)]
    budgets = [rng.randint(new_tokens // 2, new_tokens * 3 // 2) for _ in texts]

    def timed_replay(graph: Graph) -> None:
        events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
        events[-1][0].record()
        replay(graph)
        events[-1][1].record()

    decoder().release_cache()
    torch.cuda.reset_peak_memory_stats()
    weights = torch.cuda.memory_allocated()
    tracemalloc.start()
    decoder().generate(texts, budgets, **settings)
    host_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with patch.object(Graph, "replay", timed_replay):
        start = time.perf_counter()
        decoder().generate(texts, budgets, **settings)
        seconds = time.perf_counter() - start
    return {
        "seconds": seconds,
        "busy": sum(begin.elapsed_time(end) for begin, end in events) / 1e3 / seconds,
        "gpu_mb": (torch.cuda.max_memory_allocated() - weights) / 1e6,
        "host_mb": host_bytes / 1e6,
    }


def main() -> None:
    benchmark = Benchmark(__doc__)
    loads = [(256, 128, 256, "greedy"), (256, 128, 256, "sampled"), (1000, 8, 6, "greedy"), (10_000, 8, 6, "greedy")]
    cases = (
        Case(
            dict(zip(("prompts", "prompt_tokens", "new_tokens", "settings"), load, strict=True)),
            partial(measure, *load[:3], SAMPLED if load[3] == "sampled" else {}),
        )
        for load in loads
    )
    benchmark.run(cases, benchmark.parse_args(), machine)


if __name__ == "__main__":
    main()

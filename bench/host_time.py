"""The host's time for one eager call: of the wrapper, of the wrapper given its outputs, and of torch's nearest op.

On a GPU the calls are small and are not waited for, so the time includes the launch. On the CPU they have no rows, so
it is that of the dispatch and the checks.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional

import samebits
from cpu import processor
from harness import Benchmark, Case, Row
from timing import machine

CALLS_A_BURST, BURSTS = 100, 101  # a burst fits the launch queue, so no call waits for the GPU

Call = Callable[..., object]


def host_us(call: Call, device: torch.device) -> float:
    times = []
    for _ in range(BURSTS):
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS_A_BURST):
            call()
        times.append((time.perf_counter() - start) * 1e6 / CALLS_A_BURST)
    return statistics.median(times)


def calls(device: torch.device) -> dict[str, tuple[Call, Call | None]]:
    """For each op: our call, and torch's."""
    rows = int(device.type == "cuda")
    ones = partial(torch.ones, dtype=torch.bfloat16, device=device)
    q, new, k, v = ones(1, 8, rows, 64), ones(1, 8, rows, 64), ones(1, 8, 128, 64), ones(1, 8, 128, 64)
    x, weight, gains = ones(rows, 256), ones(256, 256), ones(256)
    lens, ids, inv_freq = ones(1, dtype=torch.int32), ones(rows, dtype=torch.int32), ones(32, dtype=torch.float32)
    return {
        "attention": (
            partial(samebits.attention, q, k, v, lens),
            partial(functional.scaled_dot_product_attention, q, k, v),
        ),
        "mla_attention": (
            partial(samebits.mla_attention, ones(1, 16, rows, 576), ones(1, 128, 576), lens, scale=0.1),
            None,
        ),
        "kv_write": (partial(samebits.kv_write, k, v, q, new, lens), None),
        "linear": (partial(samebits.linear, x, weight), partial(functional.linear, x, weight)),
        "rmsnorm": (partial(samebits.rmsnorm, x, gains), partial(functional.rms_norm, x, (256,), gains)),
        "gated_silu": (partial(samebits.gated_silu, x, x), None),
        "rope": (partial(samebits.rope, q, lens, inv_freq), None),
        "embed": (partial(samebits.embed, weight, ids), partial(functional.embedding, ids, weight)),
        "select": (partial(samebits.select, x), partial(torch.max, x, -1)),
    }


def measure(op: str, ours: Call, torchs: Call | None, device: torch.device) -> Row:
    buffers = {} if (out := ours()) is None else {"out": out}
    if op.endswith("attention"):
        buffers["workspace"] = torch.empty(1 << 24, dtype=torch.uint8, device=device)
    return {
        "wrapper_us": host_us(ours, device),
        "given_buffers_us": host_us(partial(ours, **buffers), device),
        "torch_us": host_us(torchs, device) if torchs else "",
    }


def main() -> None:
    benchmark = Benchmark(__doc__)
    benchmark.add_argument("--device", type=torch.device, default="cuda" if samebits.device_facts().sm else "cpu")
    arguments = benchmark.parse_args()
    device = arguments.device
    card = f"{torch.cuda.get_device_name(device)}; " if device.type == "cuda" else ""
    with torch.inference_mode():
        cases = (Case({"op": op}, partial(measure, op, *pair, device)) for op, pair in calls(device).items())
        benchmark.run(cases, arguments, partial(machine, device=card + processor()))


if __name__ == "__main__":
    main()

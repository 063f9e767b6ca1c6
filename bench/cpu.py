"""The CPU backend beside torch's best form of each call, llama.cpp, and a plain read of the same bytes.

python bench/cpu.py kernels|quantized|model|engines|isa|scaling [-k WORDS] [--output bench/results/cpu_NAME.csv]

`engines` needs `pip install gguf llama-cpp-python`, which compiles llama.cpp for this processor.
"""

import argparse
import itertools
import os
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from importlib.metadata import version
from pathlib import Path

import torch

import cpu_cases
import samebits
from cpu_cases import Calls
from cpu_models import engines, model
from harness import Benchmark, Case, Row
from timing import interleaved_ms, machine


def beside_torch(make: Callable[[], Calls], seconds: float) -> Row:
    case = make()
    case.check()
    times = interleaved_ms({"ours": case.ours, "read": case.read, **case.peers}, seconds)
    best = min(case.peers, key=times.__getitem__)
    return {
        "ours_ms": times["ours"], "torch_ms": times[best], "torch_form": best,
        "read_ms": times["read"], "ratio": times["ours"] / times[best],
    }  # fmt: skip


def kernels(arguments: argparse.Namespace) -> Iterator[Case]:
    for name, make in cpu_cases.CASES.items():
        yield Case({"case": name}, partial(beside_torch, make, arguments.seconds))


def quantized(arguments: argparse.Namespace) -> Iterator[Case]:
    def measure(rows: int) -> Row:
        return interleaved_ms(cpu_cases.quantized_projections(rows), arguments.seconds)

    return (Case({"rows": rows}, partial(measure, rows)) for rows in (1, 2, 4, 8, 64, 256))


def under_each_isa(case: Calls) -> dict[str, Callable[[int], object]]:
    """Our call under each instruction set that the processor has."""
    default = samebits.cpu_isa()

    def call(isa: str, number: int) -> None:
        os.environ["SAMEBITS_CPU_ISA"] = isa
        case.ours(number)
        os.environ["SAMEBITS_CPU_ISA"] = default

    return {f"{isa}_ms": partial(call, isa) for isa in samebits.cpu_isas()}


def instruction_sets(arguments: argparse.Namespace) -> Iterator[Case]:
    def measure(make: Callable[[], Calls]) -> Row:
        calls = under_each_isa(make())
        portable = interleaved_ms({"portable_ms": calls.pop("portable_ms")}, 0)
        return {**portable, **(interleaved_ms(calls, arguments.seconds) if calls else {})}

    for name, make in cpu_cases.MAIN_CASES.items():
        yield Case({"case": name}, partial(measure, make))


def scaling(arguments: argparse.Namespace) -> Iterator[Case]:
    """From 1 thread to 16, as far as there are cores. Where the default is AVX-512, AVX2 stands beside it."""

    @lru_cache(maxsize=1)  # a case holds a lot of memory
    def checked(name: str) -> Calls:
        case = cpu_cases.SCALING_CASES[name]()
        case.check()
        return case

    @cache
    def times(name: str, threads: int) -> dict[str, float]:
        case = checked(name)
        calls = {"ours_ms": case.ours, "read_ms": case.read, "torch_ms": next(iter(case.peers.values()))}
        if samebits.cpu_isa().startswith("avx512"):
            calls["avx2_ms"] = under_each_isa(case)["avx2_ms"]
        torch.set_num_threads(threads)
        return interleaved_ms(calls, arguments.seconds / 25)

    def measure(name: str, threads: int) -> Row:
        speedup = times(name, 1)["ours_ms"] / times(name, threads)["ours_ms"]
        return {"speedup": speedup, **times(name, threads), "torch_form": next(iter(checked(name).peers))}

    counts = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]
    for name, threads in itertools.product(cpu_cases.SCALING_CASES, counts):
        yield Case({"case": name, "threads": threads}, partial(measure, name, threads))


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return f"{facts.get('model name')} (family {facts.get('cpu family')} model {facts.get('model')})"


def main() -> None:
    modes = {
        "kernels": kernels, "quantized": quantized, "model": model, "engines": engines, "isa": instruction_sets,
        "scaling": scaling,
    }  # fmt: skip
    benchmark = Benchmark(__doc__)
    benchmark.add_argument("mode", choices=modes)
    benchmark.add_argument("--seconds", type=float, default=2.0, help="about how long to time each case")
    benchmark.add_setting("--model", help="in place of SmolLM2-135M-Instruct in `model`, or of the 360M in `engines`")
    arguments = benchmark.parse_args()
    device = f"{processor()}; {samebits.cpu_isa()}; {torch.get_num_threads()} threads"
    peers = ["llama-cpp-python"] if arguments.mode == "engines" else []

    def described() -> str:
        return machine(*(f"{peer} {version(peer)}" for peer in peers), device=device)

    with torch.inference_mode():
        benchmark.run(modes[arguments.mode](arguments), arguments, described)


if __name__ == "__main__":
    main()

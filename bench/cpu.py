"""The CPU backend beside torch's best form of each call, and beside a plain read of the same bytes.

python bench/cpu.py kernels|model|isa|scaling [-k WORDS] [--output bench/results/cpu_NAME.csv]
"""

import argparse
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import cache, lru_cache, partial
from pathlib import Path

import torch

import cpu_cases
import samebits
from cpu_cases import Calls
from harness import Benchmark, Case, Row
from timing import machine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}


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


def under_each_isa(case: Calls) -> dict[str, Callable[[int], object]]:
    """Our call under each instruction set, up to the default."""
    default = samebits.cpu_isa()

    def call(isa: str, number: int) -> None:
        os.environ["SAMEBITS_CPU_ISA"] = isa
        case.ours(number)
        os.environ["SAMEBITS_CPU_ISA"] = default

    names = ["portable", "avx2", "avx512"]
    return {f"{isa}_ms": partial(call, isa) for isa in names[: names.index(default) + 1]}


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
        if samebits.cpu_isa() == "avx512":
            calls["avx2_ms"] = under_each_isa(case)["avx2_ms"]
        torch.set_num_threads(threads)
        return interleaved_ms(calls, arguments.seconds / 25)

    def measure(name: str, threads: int) -> Row:
        speedup = times(name, 1)["ours_ms"] / times(name, threads)["ours_ms"]
        return {"speedup": speedup, **times(name, threads), "torch_form": next(iter(checked(name).peers))}

    counts = [count for count in (1, 2, 4, 8, 16) if count <= len(os.sched_getaffinity(0))]
    for name, threads in itertools.product(cpu_cases.SCALING_CASES, counts):
        yield Case({"case": name, "threads": threads}, partial(measure, name, threads))


def model_times(arguments: argparse.Namespace) -> dict[str, float]:
    """One greedy step after 128 tokens, from the token going in to the next one coming out, in each dtype."""
    from transformers import AutoModelForCausalLM

    from samebits.decoder.passes import PassRunner, Segment

    prompt, calls = list(range(1000, 1128)), {}

    def add_calls(name: str, dtype: torch.dtype) -> None:
        theirs = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
        decoder = samebits.Decoder.from_pretrained(arguments.model, "cpu", dtype)
        cache = theirs(torch.tensor([prompt])).past_key_values
        runner = PassRunner(decoder._model, 1, len(prompt) + 5, 5)
        runner.prefill([prompt])

        def their_step(_: int) -> int:
            token = int(theirs(torch.tensor([[7]]), past_key_values=cache).logits[0, -1].argmax())
            cache.crop(-1)
            return token

        def our_pass(rows: int) -> Callable[[int], object]:
            return lambda _: samebits.select(runner.run([Segment(len(prompt), [7] * rows, rows)])).first.tolist()

        weights = torch.ones(sum(parameter.nbytes for parameter in theirs.parameters()) // 4)
        calls[f"{name} transformers"], calls[f"{name} read"] = their_step, lambda _: weights.sum()
        calls[f"{name} step"], calls[f"{name} verify"] = our_pass(1), our_pass(5)

    for name, dtype in MODEL_DTYPES.items():
        add_calls(name, dtype)
    return interleaved_ms(calls, 5 * arguments.seconds)


def model(arguments: argparse.Namespace) -> Iterator[Case]:
    """The ratio is over transformers in its faster dtype, so either case times both dtypes."""
    times = cache(partial(model_times, arguments))

    def measure(name: str) -> Row:
        their_best = min(times()[f"{dtype} transformers"] for dtype in MODEL_DTYPES)
        row = {f"{part}_ms": times()[f"{name} {part}"] for part in ("step", "transformers", "read", "verify")}
        return {**row, "ratio": row["step_ms"] / their_best, "verify_ratio": row["verify_ms"] / row["step_ms"]}

    return (Case({"dtype": name}, partial(measure, name)) for name in MODEL_DTYPES)


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return f"{facts.get('model name')} (family {facts.get('cpu family')} model {facts.get('model')})"


def main() -> None:
    modes = {"kernels": kernels, "model": model, "isa": instruction_sets, "scaling": scaling}
    benchmark = Benchmark(__doc__)
    benchmark.add_argument("mode", choices=modes)
    benchmark.add_argument("--seconds", type=float, default=2.0, help="about how long to time each case")
    benchmark.add_setting("--model", default=MODEL)
    arguments = benchmark.parse_args()
    device = f"{processor()}; {samebits.cpu_isa()}; {torch.get_num_threads()} threads"
    with torch.inference_mode():
        benchmark.run(modes[arguments.mode](arguments), arguments, partial(machine, device=device))


if __name__ == "__main__":
    main()
